"""How many cores this process may keep busy, and how much memory it may fill."""

import contextlib
import math
import os
import resource
from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def usable_cores(root: Path = Path("/")) -> int:
    """Its affinity, or less if a container's quota allows less."""
    has_affinity = hasattr(os, "sched_getaffinity")
    cores = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    quotas = _limits(root, "cpu", ("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us"))
    return min([cores, *(math.ceil(quota / period) for quota, period in quotas)])


def usable_memory(root: Path = Path("/")) -> int:
    """The machine's bytes, or fewer if a container or `ulimit` allows fewer."""
    of_groups = _limits(root, "memory", ("memory.max",), ("memory.limit_in_bytes",))
    own = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([physical, *(limit for [limit] in of_groups), *(n for n in own if n > 0)])


def _limits(
    root: Path, controller: str, files: tuple[str, ...], older_files: tuple[str, ...]
) -> Iterator[list[int]]:
    """The numbers in those files, for each control group that it is in and those above them."""
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if controllers and controller not in controllers.split(","):
                continue
            group = PurePosixPath(name.lstrip("/"))
            for each in group, *group.parents:
                folder = root / "sys/fs/cgroup" / controllers / each
                with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
                    texts = (
                        (folder / f).read_text() for f in (older_files if controllers else files)
                    )
                    if (numbers := list(map(int, " ".join(texts).split())))[0] > 0:
                        yield numbers
