"""The file job: plan shards, read them, encode them, write them, and keep the manifest."""
