"""Memory is taken for speed only where the machine and the container have plenty."""

import pytest

from gpusearch import memory

GIB = 1 << 30
MACHINE = {"proc/meminfo": f"MemTotal:  {64 << 20} kB\nMemAvailable:  {60 << 20} kB\n"}


@pytest.mark.parametrize(
    ("files", "spare"),
    [
        ({}, 0),
        (MACHINE, 28),
        ({"proc/meminfo": f"MemTotal: {64 << 20} kB\nMemAvailable: {20 << 20} kB\n"}, 0),
        (MACHINE | {"proc/self/cgroup": "0::/\n", "sys/fs/cgroup/memory.max": "max\n"}, 28),
        (
            MACHINE
            | {
                "proc/self/cgroup": "0::/jobs/7\n",
                "sys/fs/cgroup/jobs/7/memory.max": "max\n",
                "sys/fs/cgroup/jobs/memory.max": f"{8 * GIB}\n",
                "sys/fs/cgroup/jobs/memory.stat": f"anon {GIB}\nfile {6 * GIB}\n",
            },
            3,
        ),
        (
            MACHINE
            | {
                "proc/self/cgroup": "5:cpu:/docker/a\n4:memory:/docker/a\n",
                "sys/fs/cgroup/memory/memory.limit_in_bytes": f"{4 * GIB}\n",
                "sys/fs/cgroup/memory/memory.stat": f"total_rss {GIB}\n",
            },
            1,
        ),
    ],
    ids=["not-linux", "idle", "busy", "unlimited", "parent-limit", "version-1"],
)
def test_half_of_the_memory_is_left_alone(files, spare, tmp_path, monkeypatch):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(memory, "_ROOT", tmp_path)

    assert memory.spare_bytes() == spare * GIB
