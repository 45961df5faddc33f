"""raytok's engines against other tokenizers: one core, first-seen text, 64 documents a batch."""

import random
from collections import Counter
from pathlib import Path

from benchmarks import contenders, harness
from raytok.capabilities import describe

BATCH_DOCUMENTS = 64


def measure(arguments, corpus, names):
    texts = harness.documents(arguments.corpus, corpus)
    sample, *batches = (
        texts[at : at + BATCH_DOCUMENTS] for at in range(0, len(texts), BATCH_DOCUMENTS)
    )
    running, left_out = contenders.start(
        names, arguments.tokenizer, sample, 1, arguments.tokenizers_1
    )
    seconds, nbytes, wrong = Counter(), 0, set()
    shuffler = random.Random(0)
    for batch in batches:
        if nbytes > arguments.megabytes * 1e6:
            break
        order = shuffler.sample(list(running), len(running))  # each leaves the caches differently
        results = {name: running[name].encode(batch) for name in order}
        seconds.update({name: elapsed for name, (elapsed, _) in results.items()})
        wrong |= {name for name in results if results[name][1] != results[contenders.REFERENCE][1]}
        nbytes += harness.size_of(batch)
    for contender in running.values():
        contender.close()
    if any(name.startswith("raytok") for name in (*wrong, *left_out)):
        raise SystemExit(f"raytok failed on {corpus}: wrong ids from {wrong}; left out: {left_out}")

    speeds = {
        name: nbytes / 1e6 / elapsed for name, elapsed in seconds.items() if name not in wrong
    }
    ours = speeds["raytok cpu"]
    result = {
        "megabytes": nbytes / 1e6,
        "MB/s": speeds,
        "left out": left_out | dict.fromkeys(wrong, "gives other ids"),
    }
    if "fastokens" in speeds:
        result["against fastokens"] = harness.target(ours / speeds["fastokens"], at_least=0.9)
    ratio = ours / speeds[contenders.REFERENCE]
    result["against the reference"] = (
        ratio if corpus == "multilingual" else harness.target(ratio, at_least=40)
    )
    return result


def main():
    parser = harness.parser(__doc__)
    parser.add_argument("--megabytes", type=float, default=30, help="of each corpus, at most")
    parser.add_argument("--tokenizers-1", help="a Python that has tokenizers 1.0")
    parser.add_argument("--chart", type=Path, help="draw the speeds here, as SVG or PNG")
    arguments = parser.parse_args()
    card = describe(None)["devices"]["cuda"]
    names = [
        "raytok cpu",
        *(["raytok cuda"] if card not in (None, "emulator") else []),
        *contenders.PEERS,
    ]
    results = {corpus: measure(arguments, corpus, names) for corpus in harness.CORPORA}
    harness.report({"card": card, **results}, arguments.json)
    if arguments.chart:
        from benchmarks import chart

        title = f"MB/s on one core: {arguments.tokenizer.name}, text seen for the first time"
        chart.draw({name: each["MB/s"] for name, each in results.items()}, title, arguments.chart)


if __name__ == "__main__":
    main()
