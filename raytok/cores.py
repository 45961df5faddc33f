"""How many cores this process may keep busy."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def usable_cores(root: Path = Path("/")) -> int:
    """Its affinity, or less if a container's quota allows less."""
    has_affinity = hasattr(os, "sched_getaffinity")
    cores = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    return min([cores, *map(math.ceil, _quotas(root))])


def _quotas(root: Path) -> Iterator[float]:
    """In cores, of each control group that it is in, and of the groups above those."""
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if controllers and "cpu" not in controllers.split(","):
                continue
            files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            group = PurePosixPath(name.lstrip("/"))
            for folder in (
                root / "sys/fs/cgroup" / controllers / g for g in (group, *group.parents)
            ):
                with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
                    quota, period = " ".join((folder / f).read_text() for f in files).split()
                    if int(quota) > 0:
                        yield int(quota) / int(period)
