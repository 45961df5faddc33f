"""The file job, Parquet to Megatron, against bare processes and datatrove. Start-up is left out.

The large input repeats the corpora, and repeated text encodes faster, so both sides of each ratio
get the same files and start with empty caches.
"""

import json
import multiprocessing
import os
import random
import shutil
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

import raytok
from benchmarks import harness
from raytok.pool.control import cluster

ROUNDS = 5

DATATROVE = """
import sys, time
from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.readers import ParquetReader
from datatrove.pipeline.tokens import MegatronDocumentTokenizer

source, output, tokenizer, eod = sys.argv[1:]
writer = MegatronDocumentTokenizer(output, tokenizer_name_or_path=tokenizer, eos_token=eod)
writer.tokenizer  # loaded before the clock starts
started = time.perf_counter()
LocalPipelineExecutor([ParquetReader(source), writer], logging_dir=output + "/logs").run()
print(time.perf_counter() - started)
"""


def write_inputs(folder, texts, megabytes):
    """The same documents as Parquet and as JSONL. Returns the bytes of text."""
    table, copies = pa.table({"text": texts}), megabytes * 1e6 / harness.size_of(texts)
    rows, nbytes = round(len(texts) * copies), 0
    folder.mkdir()
    with (
        pq.ParquetWriter(folder / "in.parquet", table.schema, compression="zstd") as writer,
        (folder / "in.jsonl").open("w") as lines,
    ):
        for start in range(0, rows, len(texts)):
            writer.write_table(table[: rows - start], row_group_size=512)
            lines.writelines(
                json.dumps({"text": t}, ensure_ascii=False) + "\n" for t in texts[: rows - start]
            )
            nbytes += harness.size_of(texts[: rows - start])
    return nbytes


def bare_worker(rank, workers, tokenizer, source, output, barrier):
    os.environ.update(RAYON_NUM_THREADS="1", FASTOKENS_BPE_THREADS="1")
    import fastokens

    encoder = fastokens.Tokenizer.from_file(str(tokenizer / "tokenizer.json"))
    encoder.encode_batch_flat(pa.array(["warm"]).to_pylist())
    file = pq.ParquetFile(source)
    barrier.wait()
    with open(f"{output}{rank}.bin", "wb") as ids:
        for group in range(rank, file.num_row_groups, workers):
            texts = file.read_row_group(group, use_threads=False)["text"].to_pylist()
            ids.write(encoder.encode_batch_flat(texts)[0])
        barrier.wait()
        os.fsync(ids.fileno())
    barrier.wait()


def bare_seconds(arguments, source, scratch):
    """To write the ids, and then to get them onto the disk, as the job does for each shard."""
    context = multiprocessing.get_context("spawn")
    barrier, output = context.Barrier(arguments.workers + 1), Path(tempfile.mkdtemp(dir=scratch))
    common = arguments.workers, arguments.tokenizer, source, output / "ids", barrier
    processes = [
        context.Process(target=bare_worker, args=(rank, *common))
        for rank in range(arguments.workers)
    ]
    for process in processes:
        process.start()
    barrier.wait()
    elapsed = harness.seconds(barrier.wait), harness.seconds(barrier.wait)
    for process in processes:
        process.join()
    shutil.rmtree(output)
    return elapsed


def pool_run(arguments, source, scratch, **options):
    """The seconds, and the most memory that a worker ever held."""
    settings, output = raytok.Settings(local_bytes=0), tempfile.mkdtemp(dir=scratch)
    with raytok.Pool(arguments.tokenizer, 0, arguments.workers, settings=settings) as pool:
        time.sleep(2)  # Ray is still starting its own idle workers
        summary = pool.encode_files(
            source, output, format="megatron", append_eod=arguments.eod, **options
        )
        statuses = [Path(f"/proc/{w['pid']}/status").read_text() for w in pool.metrics()["workers"]]
    shutil.rmtree(output)
    return summary["seconds"], max(int(s.split("VmHWM:")[1].split()[0]) for s in statuses) * 1024


def against_datatrove(arguments, scratch, copies):
    """It runs as one task, and `tokenizers` then spreads each batch over the same cores."""
    source = Path(tempfile.mkdtemp(dir=scratch))
    for copy in range(copies):
        shutil.copy(arguments.corpus / "code.parquet", source / f"{copy}.parquet")
    command = [arguments.datatrove, "-c", DATATROVE, source, tempfile.mkdtemp(dir=scratch)]
    command += [arguments.tokenizer / "tokenizer.json", arguments.eod]
    environment = os.environ | {"RAYON_NUM_THREADS": str(arguments.workers)}
    theirs = float(subprocess.check_output(command, env=environment, stderr=subprocess.DEVNULL))
    shard_bytes = (copies * 16 << 20) // arguments.workers  # about two shards a worker
    runs = [pool_run(arguments, source, scratch, shard_bytes=shard_bytes) for _ in range(ROUNDS)]
    ours = statistics.median(seconds for seconds, _ in runs)
    return {
        "seconds": {"raytok": ours, "datatrove": theirs},
        "ratio": harness.target(theirs / ours, at_least=40),
    }


def main():
    parser = harness.parser(__doc__)
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    parser.add_argument("--megabytes", type=float, default=1000)
    parser.add_argument("--eod", default="<|end_of_text|>", help="the end-of-document token")
    parser.add_argument("--datatrove", help="a Python that has datatrove")
    arguments = parser.parse_args()
    texts = [text for name in harness.CORPORA for text in harness.documents(arguments.corpus, name)]
    random.Random(0).shuffle(texts)

    with tempfile.TemporaryDirectory() as scratch, cluster.connection(None):
        large, small = Path(scratch, "large"), Path(scratch, "small")
        nbytes = write_inputs(large, texts, arguments.megabytes)
        growth = nbytes / write_inputs(small, texts, arguments.megabytes / 10)
        os.sync()
        source = large / "in.parquet"
        rounds = [
            (*bare_seconds(arguments, source, scratch), *pool_run(arguments, source, scratch))
            for _ in range(ROUNDS)
        ]
        bare, syncing, parquet, memory = map(statistics.median, zip(*rounds, strict=True))
        jsonl, jsonl_memory = pool_run(arguments, large / "in.jsonl", scratch)
        tenth, _ = pool_run(arguments, small / "in.parquet", scratch)
        results = {
            "workers": arguments.workers,
            "copies of the corpora": nbytes / harness.size_of(texts),
            "MB/s": {
                "bare": nbytes / 1e6 / bare,
                "Parquet": nbytes / 1e6 / parquet,
                "JSONL": nbytes / 1e6 / jsonl,
            },
            "against bare processes": harness.target(bare / parquet, at_least=1.3),
            "against bare processes that sync": (bare + syncing) / parquet,
            "JSONL against Parquet": harness.target(parquet / jsonl, at_least=0.6),
            "time for ten times the text": harness.target(
                parquet / tenth, at_most=round(growth, 1)
            ),
            "peak GB in a worker": harness.target(max(memory, jsonl_memory) / 1e9, at_most=1),
        }
        for copies in (1, 4) if arguments.datatrove else ():
            name = f"against datatrove, {copies} x the code corpus"
            results[name] = against_datatrove(arguments, scratch, copies)
    harness.report(results, arguments.json)


if __name__ == "__main__":
    main()
