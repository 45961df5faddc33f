"""The jobs as functions. Each loads its tokenizer, and chooses where its tasks run."""
