"""Text and ids in, ids out: the prefix cache, the GPU's own calls, and the streamer."""
