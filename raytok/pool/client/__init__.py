"""In the caller's process: choose a worker, send, and retry."""
