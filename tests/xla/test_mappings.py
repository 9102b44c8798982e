"""A process that compiles many programs stays below the limit on memory mappings."""

import subprocess
import sys

import pytest

from jaxpg._xla import mappings as _mappings

LOOP = """
import itertools, types
import jax, jaxpg
from jaxpg._xla import mappings as _mappings

def growth():
    jax.clear_caches()
    counts = [_mappings._count()]
    for states in range(2, 10):
        jaxpg.random_mdp(key, states, 2)
        counts.append(_mappings._count())
    return max(counts) - counts[0]

key = jax.random.key(0)
jaxpg.random_mdp(key, 10, 2)
unwatched = growth()
limit = _mappings._count() - 3 * unwatched // 4
_mappings.SPARE, _mappings.LIMIT = 0, types.SimpleNamespace(read_text=lambda: limit)
_mappings.time = types.SimpleNamespace(monotonic=itertools.count(10**9).__next__)
assert growth() < 0.75 * unwatched
"""


@pytest.mark.slow
@pytest.mark.skipif(not _mappings.MAPPINGS.exists(), reason="only Linux has the limit")
def test_programs_are_dropped_before_the_limit():
    subprocess.run([sys.executable, "-c", LOOP], check=True, timeout=120)
