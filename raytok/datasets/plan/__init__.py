"""Which files a job reads, and which shards it makes of them."""
