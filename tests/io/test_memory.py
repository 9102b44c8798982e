"""Refusals for memory respect the limits of Linux's control groups."""

import pytest

from jaxpg.io import _memory

UNLIMITED = {"job/step/memory.max": "max\n", "job/step/memory.current": "5\n"}
LAYOUTS = {
    "version 2, limited above": {
        "cgroup": "0::/job/step\n",
        "job/memory.max": "9000\n",
        "job/memory.current": "8000\n",
        "job/memory.stat": "anon 5000\nactive_file 1000\ninactive_file 2000\n",
    }
    | UNLIMITED,
    "version 1, with its own group as the root": {
        "cgroup": "5:cpu,cpuacct:/docker/a\n4:memory:/docker/a\n0::/\n",
        "memory/memory.limit_in_bytes": "9000\n",
        "memory/memory.usage_in_bytes": "8000\n",
        "memory/memory.stat": "inactive_file 1\ntotal_inactive_file 3000\n",
    },
}


@pytest.fixture
def system(tmp_path, monkeypatch):
    monkeypatch.setattr(_memory, "_MEMBERSHIP", tmp_path / "cgroup")
    monkeypatch.setattr(_memory, "_GROUPS", tmp_path)

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    return write


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_container_has_its_limit_less_what_cannot_give_way(system, name):
    system(LAYOUTS[name])
    _memory.check_fits("This", 4000, "use less")
    with pytest.raises(ValueError, match=r"needs about 5\.0 kB of memory, but 4\.0 kB is free"):
        _memory.check_fits("This", 5000, "use less")


@pytest.mark.parametrize("files", [{}, {"cgroup": "0::/job/step\n"} | UNLIMITED])
def test_without_a_limit_the_host_decides(system, monkeypatch, files):
    system(files)
    monkeypatch.setattr("psutil.virtual_memory", lambda: type("Memory", (), {"available": 77}))
    assert _memory.free_memory() == 77
