"""`encode_dataset`: ids for data that the caller holds, and not for files."""
