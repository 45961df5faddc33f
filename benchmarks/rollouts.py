"""A rollout's turn against `renderers`' `bridge_to_next_turn`, which must give the same ids."""

import json
import pickle
import statistics

from renderers.configs import Llama3RendererConfig, Qwen3RendererConfig
from renderers.llama_3 import Llama3Renderer
from renderers.qwen3 import Qwen3Renderer
from transformers import AutoTokenizer

import raytok
from benchmarks import harness

TURNS, ROLLOUTS = 200, 5
SAMPLED_BYTES, MESSAGE_BYTES = 1200, 1000
PARAMETERS = {"type": "object", "properties": {"query": {"type": "string"}}}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "search", "description": "Search.", "parameters": PARAMETERS},
    }
]


def peer_for(tokenizer):
    """And what its model writes around some reasoning and a call."""
    call = json.dumps({"name": "search", "arguments": {"query": "tides"}}, separators=(",", ":"))
    if "<|im_end|>" in tokenizer.get_added_vocab():
        peer = Qwen3Renderer(tokenizer, Qwen3RendererConfig(thinking_retention="all"))
        return peer, "<think>\n", f"\n</think>\n\n<tool_call>\n{call}\n</tool_call><|im_end|>"
    return Llama3Renderer(tokenizer, Llama3RendererConfig()), "", f"{call}<|eot_id|>"


def one_rollout(ours, theirs, fresh):
    """The seconds of each turn on each side."""
    peer, before, after = peer_for(theirs)
    opening = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "When?"}]
    rollout = ours.rollout(opening, TOOLS)
    ids = rollout.ids.tolist()

    def our_turn(sampled, messages):
        rollout.add_sampled(sampled)
        rollout.add_messages(messages)
        return rollout.ids, rollout.loss_mask

    def their_turn(sampled, messages):
        nonlocal ids
        ids = peer.bridge_to_next_turn(ids, sampled, messages, tools=TOOLS).token_ids

    turns = [
        (
            theirs.encode(before + fresh.take(SAMPLED_BYTES) + after, add_special_tokens=False),
            [{"role": "tool" if turn % 4 else "user", "content": fresh.take(MESSAGE_BYTES)}],
        )
        for turn in range(TURNS)
    ]
    sides = {"raytok": our_turn, "renderers": their_turn}
    times = {name: [harness.seconds(side, *turn) for turn in turns] for name, side in sides.items()}
    if rollout.ids != ids:
        raise SystemExit("the ids differ")
    return times, rollout


def measure(folder, fresh):
    ours, theirs = raytok.Tokenizer.load(folder, "cpu"), AutoTokenizer.from_pretrained(folder)
    runs, rollouts = zip(*(one_rollout(ours, theirs, fresh) for _ in range(ROLLOUTS)), strict=True)
    results = {}
    for first, last in (3, 12), (191, 200):
        times = {
            name: statistics.median(each for run in runs for each in run[name][first - 1 : last])
            for name in runs[0]
        }
        results[f"turns {first} to {last}"] = {
            "µs": {name: 1e6 * seconds for name, seconds in times.items()},
            "speed-up": harness.target(times["renderers"] / times["raytok"], at_least=3),
        }
    trips = [harness.seconds(lambda r: pickle.loads(pickle.dumps(r)), each) for each in rollouts]
    first = {name: 1e6 * statistics.median(run[name][0] for run in runs) for name in runs[0]}
    return results | {
        "the first turn, µs": first,
        "a pickle": {
            "MB": len(pickle.dumps(rollouts[0])) / 1e6,
            "ms": 1e3 * statistics.median(trips),
        },
    }


def main():
    arguments = harness.parser(__doc__, tokenizers="+").parse_args()
    fresh = harness.FreshText(arguments.corpus)
    harness.report(
        {each.name: measure(each, fresh) for each in arguments.tokenizer}, arguments.json
    )


if __name__ == "__main__":
    main()
