"""Settings for all the tests. Nearly all of their time goes into compiling."""

import json
import os
import shlex
import tempfile

import jax
import pytest

from jaxpg.cli import main

jax.config.update("jax_enable_x64", True)
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")

# These start first, so that no worker is left alone with one at the end.
LONG_FILES = ["documentation", "derivatives", "planted_errors", "long_episodes", "sparse", "solve"]
LONG_FILES += ["accuracy", "published", "natural_gradient", "transforms", "theorem", "estimators"]
LONG_FILES += ["cli_verify", "degenerate", "scales", "testing"]


def set_everywhere(option, value):
    """Here, and through the environment in the workers and in processes that tests start."""
    jax.config.update(option, value)
    os.environ[option.upper()] = str(value)


def pytest_configure(config):
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        folder = tempfile.TemporaryDirectory(prefix="jaxpg-compiled-")
        config.add_cleanup(folder.cleanup)
        set_everywhere("jax_compilation_cache_dir", folder.name)
        set_everywhere("jax_persistent_cache_min_compile_time_secs", 0.05)


def pytest_collection_modifyitems(items):
    places = {f"test_{name}.py": place for place, name in enumerate(LONG_FILES)}
    items.sort(key=lambda item: places.get(item.path.name, len(places)))


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """LLVM's optimiser is off, unless a test is marked `optimised`."""
    is_optimised = item.get_closest_marker("optimised") is not None
    if is_optimised and jax.config.values["jax_disable_most_optimizations"]:
        jax.clear_caches()  # or it would reuse what earlier tests compiled
    set_everywhere("jax_disable_most_optimizations", not is_optimised)


@pytest.fixture
def command_line(capsys, tmp_path, monkeypatch):
    """Run a command in an empty folder, check its status, and give its report or its error."""
    monkeypatch.chdir(tmp_path)

    def run(command, status=0):
        assert main(shlex.split(command)) == status
        out, err = capsys.readouterr()
        if status == 2:
            assert not out and err.count("\n") == 1 and err.startswith("jaxpg: error: ")
            return err
        return json.loads(out, parse_constant=pytest.fail) if "--json" in command else out + err

    return run
