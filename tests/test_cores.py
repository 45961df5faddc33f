import os

import pytest

from raytok.cores import usable_cores, usable_memory


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        (None, {}, 12),
        ("0::/", {"cpu.max": "max 100000"}, 12),
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "6400000 100000"}, 12),
        ("0::/pod/box", {"pod/cpu.max": "10000 100000", "pod/box/cpu.max": "max 100000"}, 1),
        ("0::/on/the/host", {"cpu.max": "200000 100000"}, 2),
        (
            "5:memory:/\n4:cpu,cpuacct:/",
            {"cpu,cpuacct/cpu.cfs_quota_us": "400000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            4,
        ),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 12),
    ],
)
def test_the_cores_are_the_affinity_or_the_tightest_quota(
    tmp_path, monkeypatch, groups, files, cores
):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(12)))
    contents = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (contents | ({"proc/self/cgroup": groups} if groups else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert usable_cores(tmp_path) == cores


def test_the_memory_is_that_of_the_tightest_group(tmp_path):
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text("0::/job/step\n")
    (step := tmp_path / "sys/fs/cgroup/job/step").mkdir(parents=True)
    (step / "memory.max").write_text("max\n")
    assert usable_memory(tmp_path) > 2**30
    (step.parent / "memory.max").write_text("1000000\n")
    assert usable_memory(tmp_path) == 1_000_000
