"""Refusing work that cannot fit in memory, before any is allocated."""

import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

# Checking and converting a dense model holds about this many bytes for each entry given.
BYTES_PER_ENTRY = 32

_MEMBERSHIP, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# For Linux's control groups, versions 2 and 1: the limit, the use, and the prefix of its parts.
_ACCOUNTS = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def check_fits(what: str, needed: int, remedy: str, *, limit: float = math.inf) -> None:
    """Raise unless `needed` bytes are free, and within a device's `limit`."""
    if needed > (free := int(min(free_memory(), limit))):
        from rich.filesize import decimal

        sizes = f"about {decimal(needed)} of memory, but {decimal(free)} is free"
        raise ValueError(f"{what} needs {sizes}; {remedy}.")


def free_memory() -> int:
    """The bytes that the host has free, or fewer if a container or a cluster job is limited."""
    import psutil

    return max(min([psutil.virtual_memory().available, *_free_in_groups()]), 0)


def _free_in_groups() -> Iterator[int]:
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else ():
        _, controller, name = line.split(":", 2)
        if controller not in _ACCOUNTS:
            continue
        (limit, use, prefix), own = _ACCOUNTS[controller], Path(name.lstrip("/"))
        for group in (_GROUPS / controller / path for path in (own, *own.parents)):
            # A group may be hidden from this process, or have the limit "max".
            with suppress(OSError, ValueError):
                free = int((group / limit).read_text()) - int((group / use).read_text())
                parts = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
                # The page cache counts as used, but can be reclaimed.
                yield free + sum(int(parts.get(f"{prefix}{x}active_file", 0)) for x in ("", "in"))
