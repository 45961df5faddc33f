"""How often the router looks and tells. `benchmarks.scale` measures the costs behind these."""

POLL_S = 0.2
SILENCE_S = 2.0
"""A worker that takes longer to answer gets no new requests until it does."""
DISCOVERY_S = 5.0
LONG_POLL_S = 5.0

MAX_CALLS_PER_S = 500
"""What the router spends on asking workers, and again on answering clients."""
MAX_ROUTES_PER_S = 100_000
"""How many rows of the table it sends out, to all clients together."""


def poll_interval_s(workers: int) -> float:
    return max(POLL_S, workers / MAX_CALLS_PER_S)


def publish_interval_s(workers: int, clients: int) -> float:
    """A large pool gets staler tables, and not a router that falls behind."""
    return max(
        poll_interval_s(workers), clients / MAX_CALLS_PER_S, clients * workers / MAX_ROUTES_PER_S
    )
