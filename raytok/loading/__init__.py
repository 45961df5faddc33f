"""What a tokenizer is, apart from any engine that runs it."""
