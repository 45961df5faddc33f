"""A cross-encoder's inputs for a query and some documents, and their order by its scores."""

import numpy as np

import raytok

QUERY = "When is high water?"
DOCUMENTS = ["The harbour has a café.", "High water is at six.", "The water is cold. " * 500]


def cross_encoder(input_ids, attention_mask, token_type_ids):
    """Stands in for a model: how many of the query's tokens each document has."""
    return np.array(
        [
            np.isin(ids[types == 0], ids[(types == 1) & (mask == 1)]).sum()
            for ids, mask, types in zip(input_ids, attention_mask, token_type_ids, strict=True)
        ]
    )


tokenizer = raytok.Tokenizer.load("google-bert/bert-base-uncased")
batch = tokenizer.encode_padded(
    [QUERY] * len(DOCUMENTS), DOCUMENTS, max_length=64, truncation="only_second"
)
print(batch["input_ids"].shape)
for index in np.argsort(-cross_encoder(**batch)):
    print(DOCUMENTS[index][:24])
