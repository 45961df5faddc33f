"""A row of a dataset becomes an example: its kind, its text, and which ids are learned."""
