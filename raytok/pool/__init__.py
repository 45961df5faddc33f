"""The Ray pool. The router decides, and the text goes around it, straight to a worker."""
