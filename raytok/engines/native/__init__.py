"""The `cpu` engine: tables compiled in Python, and run by the C++ in `csrc`."""
