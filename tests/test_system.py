import os
import sys

import pytest

from tensorsched import Error, system

V2_MOUNT = "30 24 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw\n"
V1_MOUNTS = (
    "31 24 0:27 /docker/a /sys/fs/cgroup/cpuset rw - cgroup cgroup rw,cpuset\n"
    "32 24 0:28 /docker/a /sys/fs/cgroup/cpu rw - cgroup cgroup rw,cpu,cpuacct\n"
)


def lay_out(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")
    return root


@pytest.mark.parametrize(
    ("groups", "mounts", "files", "quota"),
    [
        ("0::/", V2_MOUNT, {"cpu.max": "max 100000"}, None),
        ("0::/", V2_MOUNT, {"cpu.max": "150000 100000"}, 1.5),
        ("0::/a/b", V2_MOUNT, {"a/cpu.max": "2000 1000", "a/b/cpu.max": "4000 1000"}, 2),
        ("0::/a", V2_MOUNT, {"other/cpu.max": "1000 1000"}, None),
        ("0::/../outside", V2_MOUNT, {"cpu.max": "3000 1000"}, 3),
        (
            "3:cpuset:/docker/a\n2:cpu,cpuacct:/docker/a",
            V1_MOUNTS,
            {"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"},
            0.5,
        ),
        (
            "2:cpu,cpuacct:/docker/a",
            V1_MOUNTS,
            {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"},
            None,
        ),
        ("", "", {}, None),
    ],
)
def test_cgroup_quota(tmp_path, groups, mounts, files, quota):
    lay_out(tmp_path / "proc/self", {"cgroup": groups, "mountinfo": mounts})
    lay_out(tmp_path / "sys/fs/cgroup", files)
    assert system.cgroup_quota(tmp_path) == quota


@pytest.mark.parametrize(("quota", "cores"), [(None, 4), (0.5, 1), (2.9, 2), (64, 4)])
def test_usable_cores(monkeypatch, quota, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 2, 4, 6})
    monkeypatch.setattr(system, "cgroup_quota", lambda: quota)
    assert system.usable_cores() == cores


def test_cache_sizes(tmp_path):
    caches = ["1 Data 48K", "1 Instruction 32K", "2 Unified 2M", "3 Unified 0K", "4 Unified ?"]
    for n, facts in enumerate(caches):
        files = dict(zip(("level", "type", "size"), facts.split(), strict=True))
        lay_out(tmp_path / f"sys/devices/system/cpu/cpu0/cache/index{n}", files)
    assert system.cache_sizes(tmp_path) == {1: 48 << 10, 2: 2 << 20}


def test_another_operating_system(monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    with pytest.raises(Error, match=r"Linux.*darwin"):
        system.usable_cores()
