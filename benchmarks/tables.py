"""`encode_dataset` on more ids than the object store holds: a table, a stream, and files."""

import statistics
import tempfile
import time

import pyarrow as pa
import pyarrow.dataset as ds

import raytok
from benchmarks import harness
from raytok.pool.control import cluster

STORE_BYTES = 150 << 20
COPIES = 8


def drain(reader):
    for _ in reader:
        pass


def timed(action):
    """Its seconds, and those of CPU in this process, which cap any number of workers."""
    started = time.process_time()
    return harness.seconds(action), time.process_time() - started


def main():
    arguments = harness.parser(__doc__).parse_args()
    once = pa.table({"text": harness.documents(arguments.corpus, "prose")})
    table = pa.concat_tables([once] * COPIES)
    with (
        cluster.connection(None, object_store_memory=STORE_BYTES),
        raytok.Pool(arguments.tokenizer, 0, 2) as pool,
        tempfile.TemporaryDirectory() as folder,
    ):
        ds.write_dataset(table, folder, format="parquet", max_rows_per_group=512)
        files = ds.dataset(folder)
        actions = {
            "table": lambda: pool.encode_dataset(table),
            "stream": lambda: drain(pool.encode_dataset(table.to_reader())),
            "files": lambda: drain(pool.encode_dataset(files)),
            "files, read here": lambda: drain(pool.encode_dataset(files.scanner().to_reader())),
        }
        id_bytes = actions["table"]()["input_ids"].nbytes
        rounds = [{name: timed(action) for name, action in actions.items()} for _ in range(3)]
    speeds, caps = (
        {
            name: table.nbytes / 1e6 / statistics.median(r[name][i] for r in rounds)
            for name in actions
        }
        for i in (0, 1)
    )
    results = {
        "MB of ids": id_bytes / 1e6,
        "MB/s": speeds,
        "MB for each CPU second of the caller": caps,
        "a table's time over a stream's": harness.target(
            speeds["stream"] / speeds["table"], at_most=2
        ),
    }
    harness.report(results, arguments.json)


if __name__ == "__main__":
    main()
