import json
from typing import Annotated, Any

from typer import Argument

from raytok.cli import shared

_COLUMNS = ("worker", "host", "node", "engine", "card", "queued", "requests", "MB", "p99 ms")


def status(
    name: Annotated[str, Argument(help="The name that the pool was started with.")],
    address: shared.Address = None,
    as_json: shared.AsJson = False,
) -> None:
    """Show a named pool's workers and their load."""
    from raytok.pool.pool import Pool, client_of

    with Pool._connect(name, address, with_local_engine=False) as pool:
        report: dict[str, Any] = {"tokenizer": client_of(pool).spec.name} | pool.metrics()
    if as_json:
        print(json.dumps(report, indent=2))
        return
    count = len(report["workers"])
    print(
        f"{name}: {report['tokenizer']}, {count} worker{'s' * (count != 1)}, "
        f"{report['queue_depth']:,} queued, {report['requests']:,} answered"
    )
    rows = [_COLUMNS, *map(_row, report["workers"])]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print(*map(str.rjust, row, widths), sep="  ")
    if report["silent_workers"]:
        print("not answering:", *report["silent_workers"])


def _row(worker: dict[str, Any]) -> tuple[str, ...]:
    return (
        *(worker["name"], worker["host"], worker["node_id"][:8], worker["engine"]),
        worker["card"] or "-",
        f"{worker['queue_depth']:,}",
        f"{worker['requests']:,}",
        f"{sum(worker['bytes'].values()) / 1e6:,.1f}",
        f"{worker['latency_s']['p99'] * 1e3:.1f}",
    )
