"""`encode_dataset` on more ids than the object store holds: a table against a stream."""

import statistics

import pyarrow as pa

import raytok
from benchmarks import harness
from raytok.pool.control import cluster

STORE_BYTES = 150 << 20
COPIES = 8


def drain(reader):
    for _ in reader:
        pass


def main():
    arguments = harness.parser(__doc__).parse_args()
    once = pa.table({"text": harness.documents(arguments.corpus, "prose")})
    table = pa.concat_tables([once] * COPIES)
    with (
        cluster.connection(None, object_store_memory=STORE_BYTES),
        raytok.Pool(arguments.tokenizer, 0, 2) as pool,
    ):
        actions = {
            "table": lambda: pool.encode_dataset(table),
            "stream": lambda: drain(pool.encode_dataset(table.to_reader())),
        }
        id_bytes = actions["table"]()["input_ids"].nbytes
        rounds = [{name: harness.seconds(act) for name, act in actions.items()} for _ in range(3)]
    seconds = {name: statistics.median(each[name] for each in rounds) for name in actions}
    results = {
        "MB of ids": id_bytes / 1e6,
        "MB/s": {name: table.nbytes / 1e6 / value for name, value in seconds.items()},
        "a table's time over a stream's": harness.target(
            seconds["table"] / seconds["stream"], at_most=2
        ),
    }
    harness.report(results, arguments.json)


if __name__ == "__main__":
    main()
