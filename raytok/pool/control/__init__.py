"""The router actor, and the starting, placing and growing of workers."""
