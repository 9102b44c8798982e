"""The devices of this host that a batch runs on."""

import os
from contextlib import suppress
from typing import Any

import jax
from typer import Option

from jaxpg.cli._options import count
from jaxpg.io._memory import free_memory

MOST_DEVICES = 1024


def devices_option() -> Any:
    """`--devices`. It acts while flags are parsed, since JAX fixes its devices at first use."""
    check = count(1, "", most=MOST_DEVICES).callback

    def split_cpu(wanted: int | None) -> int | None:
        """XLA runs a chunk of small models on one core, so each core becomes a device."""
        is_chosen = "xla_force_host_platform_device_count" in os.environ.get("XLA_FLAGS", "")
        is_chosen |= jax.config.values["jax_num_cpu_devices"] > 0
        if check(wanted) or not is_chosen:
            cores = getattr(os, "process_cpu_count", os.cpu_count)()
            with suppress(RuntimeError):  # a caller of `main` may have used JAX already
                jax.config.update("jax_num_cpu_devices", wanted or cores or 1)
        return wanted

    help = "How many to use on this host; by default all, or one for each CPU core."
    return Option(metavar="N", help=help, callback=split_cpu)


def chosen_devices(wanted: int | None, chunks: int, bytes_each: int) -> tuple[Any, ...]:
    """As many as have a chunk to work on. Those of a CPU also have to share its memory."""
    found = jax.local_devices()
    if (wanted or 0) > len(found):
        raise ValueError(f"--devices is {wanted}; give at most the {len(found)} of this host.")
    most = min(wanted or len(found), chunks)
    if jax.default_backend() == "cpu":
        most = min(most, free_memory() // (2 * bytes_each))
    return tuple(found[: max(most, 1)])
