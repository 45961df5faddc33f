"""Cuts a document into overlapping chunks, and makes an embedding model's inputs of them."""

import raytok

DOCUMENT = "High water is at six. The boats go out an hour before, and come back on the next flood."

tokenizer = raytok.Tokenizer.load("google-bert/bert-base-uncased")
chunks = [DOCUMENT[start:stop] for start, stop in tokenizer.chunk(DOCUMENT, 12, overlap=2)]
batch = tokenizer.encode_padded(chunks)  # none is over 12 ids, so there is nothing to truncate
for chunk, ids in zip(chunks, batch["input_ids"], strict=True):
    print(chunk, "->", ids.tolist())
