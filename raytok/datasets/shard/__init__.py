"""One shard on a worker: read it, encode it, write it."""
