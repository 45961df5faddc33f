"""Stream an Arrow dataset through a pool, in order and in bounded memory."""

from pathlib import Path

import pyarrow.dataset

import raytok

dataset = pyarrow.dataset.dataset(Path(__file__).with_name("tides.jsonl"), format="json")

with raytok.Pool("openai-community/gpt2") as pool:
    for batch in pool.encode_dataset(dataset, column="text"):
        for ids in batch["input_ids"]:
            print(ids.as_py())
