"""Set-up shared by the tests and the doctests."""

import gc
import os
from importlib.metadata import version

os.environ.setdefault("MPLBACKEND", "Agg")
# Half of the suite's time goes to compiling tiny programs, and good machine code does not pay for those.
# Set XLA_FLAGS, even to nothing, to test with the compiler's own settings.
os.environ.setdefault(
    "XLA_FLAGS",
    "--xla_backend_optimization_level=0"
    + " --xla_cpu_use_fusion_emitters=false" * version("jaxlib").startswith("0.10."),
)

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx
from hypothesis import HealthCheck, settings

jax.config.update("jax_num_cpu_devices", 4)

import layerseq as ls  # noqa: E402

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="session")
def _doctest_names(doctest_namespace, tmp_path_factory):
    doctest_namespace.update(
        jax=jax, jnp=jnp, nnx=nnx, optax=optax, ls=ls, flows=ls.flows, testing=ls.testing
    )
    doctest_namespace["folder"] = tmp_path_factory.mktemp("doctest")


@pytest.fixture(autouse=True, scope="session")
def _save_time(tmp_path_factory):
    """Many modules compile the same programs, and the collector need not walk what was imported."""
    jax.config.update("jax_compilation_cache_dir", str(tmp_path_factory.mktemp("compiled")))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(autouse=True, scope="module")
def _free_compiled_code():
    """Each compiled program holds memory mappings, of which a process may have only so many."""
    yield
    jax.clear_caches()


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield
