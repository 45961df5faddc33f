"""The two shapes of a batch: `Documents` going in, and `Rows` coming out."""
