"""Settings for tests and doctests: four CPU devices, no rank promotion, seeded examples."""

import os

import hypothesis
import jax
import pytest
from jax.experimental.compilation_cache import compilation_cache

from optax_ext._xla import platforms

jax.config.update("jax_num_cpu_devices", 4)
# Several test processes share one GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_default_matmul_precision", "highest")

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=25, database=None
)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--fast-compile",
        action="store_true",
        help="compile with as little effort as XLA allows",
    )
    parser.addoption(
        "--platform", help="run the implementations of this platform, such as tpu"
    )


def pytest_configure(config):
    if config.getoption("--fast-compile"):
        jax.config.update("jax_disable_most_optimizations", True)
        # XLA's older code generator takes half the time. Later releases reject the flag.
        if jax.__version_info__ < (0, 11):
            flags = os.environ.get("XLA_FLAGS", "")
            os.environ["XLA_FLAGS"] = f"{flags} --xla_cpu_use_fusion_emitters=false"


@pytest.fixture(autouse=True)
def _override_platform(request):
    with platforms.override_platform(request.config.getoption("--platform")):
        yield


@pytest.fixture(autouse=True, scope="session")
def _compile_each_program_once(tmp_path_factory):
    # By default each process has its own directory, because JAX does not lock the files.
    directory = jax.config.jax_compilation_cache_dir or tmp_path_factory.mktemp("compiled")
    jax.config.update("jax_compilation_cache_dir", str(directory))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    # Modules that created arrays on import have already initialized JAX without a cache.
    compilation_cache.reset_cache()


@pytest.fixture(autouse=True, scope="module")
def _unload_programs():
    """Frees compiled programs: XLA crashes past Linux's limit of 65,530 memory maps."""
    yield
    jax.clear_caches()
