"""Keeping a long-running process below Linux's limit on memory mappings.

A compiled solver holds hundreds of mappings, and XLA crashes when it cannot get another. A loop
over fifty sizes of model would get there, so near the limit JAX is told to drop its programs.
"""

import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import jax

LIMIT, MAPPINGS = Path("/proc/sys/vm/max_map_count"), Path("/proc/self/maps")
COMPILED = "/jax/core/compile/backend_compile_duration"
SPARE = 16_000  # several times what the largest program needs


def watch() -> None:
    if not (LIMIT.exists() and MAPPINGS.exists()):
        return
    next_check, kept = 0.0, 0

    def after(event: str, *_arguments: Any, **_keywords: Any) -> None:
        nonlocal next_check, kept
        if event != COMPILED or time.monotonic() < next_check:
            return
        # Mappings that survived the last time are not JAX's, and are no reason to start again.
        with suppress(OSError):  # this runs within anyone's compilation, and must not break it
            if _count() > max(int(LIMIT.read_text()) - SPARE, kept + SPARE // 8):
                jax.clear_caches()
                kept = _count()
        next_check = time.monotonic() + 1

    jax.monitoring.register_event_duration_secs_listener(after)


def _count() -> int:
    return MAPPINGS.read_bytes().count(b"\n")
