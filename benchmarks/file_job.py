"""The file job from start to exit, against a script on gigatoken. Both write to memory."""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import xxhash

from benchmarks import harness

INPUTS = {"JSON Lines": "*.jsonl", "JSON Lines, zstd": "*.jsonl.zst", "Parquet": "*.parquet"}

GIGATOKEN = """
import sys, awkward, gigatoken, numpy
folder, output, *paths = sys.argv[1:]
source = gigatoken.ParquetFileSource if "parquet" in paths[0] else gigatoken.JsonlFileSource
rows = gigatoken.Tokenizer(folder + "/tokenizer.json").encode_files(source(paths))
awkward.to_numpy(awkward.flatten(rows)).tofile(output + "/part-0.bin")
awkward.to_numpy(awkward.num(rows)).tofile(output + "/part-0.idx")
"""


def run(command, output):
    """Its seconds, and the most memory that it held."""
    shutil.rmtree(output, ignore_errors=True)
    output.mkdir()
    started = time.perf_counter()
    process = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"failed: {command}")
    return time.perf_counter() - started, usage.ru_maxrss * 1024


def side_by_side(rounds, **commands):
    """The median seconds of each (command, output), taken in turn."""
    times = [[run(*each)[0] for each in commands.values()] for _ in range(rounds)]
    return dict(zip(commands, map(statistics.median, zip(*times, strict=True)), strict=True))


def digest(output):
    found = xxhash.xxh3_128()
    for part in sorted(output.glob("part-*.bin")):
        with part.open("rb") as file:
            while block := file.read(1 << 20):
                found.update(block)
    return found.digest()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", type=Path, required=True, help="of over 65,500 tokens")
    parser.add_argument("--corpus", type=Path, required=True, help="the large corpus's folder")
    parser.add_argument("--memory", type=Path, default="/dev/shm", help="a memory file system")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--json", type=Path, help="also write the results here")
    arguments = parser.parse_args()
    raytok, results = [sys.executable, "-m", "raytok"], {}

    def encode(files, output, *flags):  # gigatoken adds no BOS
        flags = "-t", arguments.tokenizer, "-o", output, "--no-add-special-tokens", *flags
        return [*raytok, "encode", *files, *flags], output

    with tempfile.TemporaryDirectory(dir=arguments.memory) as scratch:
        ours, theirs = Path(scratch, "ours"), Path(scratch, "theirs")
        files = {name: sorted(arguments.corpus.glob(pattern)) for name, pattern in INPUTS.items()}
        lines, megatron = files["JSON Lines"], ("--format", "megatron")
        run(*encode(lines[:1], ours))  # so that the tables are compiled
        for name, paths in files.items():
            script = [sys.executable, "-c", GIGATOKEN, arguments.tokenizer, theirs, *paths], theirs
            s = side_by_side(
                arguments.rounds, raytok=encode(paths, ours, *megatron), gigatoken=script
            )
            if digest(ours) != digest(theirs):
                raise SystemExit(f"{name}: the ids differ")
            results[name] = {"s": s, "ratio": harness.target(s["gigatoken"] / s["raytok"], 1.7)}

        s = side_by_side(
            arguments.rounds,
            megatron=encode(lines, ours, *megatron),
            parquet=encode(lines, theirs, "--keep", "id"),
        )
        ratio = harness.target(s["parquet"] / s["megatron"], at_most=1.6)
        results["to Parquet with --keep id"] = {"s": s, "ratio": ratio}

        for format in "megatron", "parquet":
            flags = "--format", format
            packing = "--length", 2048, "--shuffle", 1, *flags
            s = side_by_side(
                arguments.rounds,
                encode=encode(lines, ours, "--add-special-tokens", *flags),
                pack=([*raytok, "pack", ours, "-o", theirs, *packing], theirs),
            )
            ratio = harness.target(s["pack"] / s["encode"], at_most=0.8)
            results[f"pack, {format}"] = {"s": s, "ratio": ratio}

        sources = [Path(scratch, f"source-{number}") for number in range(3)]
        for source, paths in zip(sources, (lines[:4], lines[4:7], lines[7:]), strict=True):
            run(*encode(paths, source, "--add-special-tokens"))
        manifests = (json.loads((each / "_manifest.json").read_text()) for each in sources)
        tokens = sum(shard["tokens"] for each in manifests for shard in each["shards"])
        plain = [*raytok, "pack", *sources, "-o", ours, "--length", 2048, "--shuffle", 1]
        mix = [*plain, "--weights", "60,20,20", "--tokens", tokens]
        s = side_by_side(
            arguments.rounds, plain=(plain, ours), mix=(mix, ours), dedup=([*mix, "--dedup"], ours)
        )
        results["a mix of as many tokens"] = {"s": s} | {
            name: harness.target(s[name] / s["plain"], at_most=1.2) for name in ("mix", "dedup")
        }

    with tempfile.TemporaryDirectory(dir=arguments.corpus) as scratch:  # ten times would not fit
        once = files["JSON Lines, zstd"]
        links = [Path(scratch, f"{number}.jsonl.zst") for number in range(10 * len(once))]
        for link, path in zip(links, once * 10, strict=True):
            link.hardlink_to(path)
        peaks = (run(*encode(paths, Path(scratch, "out"), *megatron))[1] for paths in (once, links))
        results["peak MB"] = {
            name: harness.target(peak / 1e6, at_most=700)
            for name, peak in zip(("once", "ten times"), peaks, strict=True)
        }
    harness.report(results, arguments.json)


if __name__ == "__main__":
    main()
