"""Set-up shared by the tests and the doctests."""

import os

os.environ.setdefault("MPLBACKEND", "Agg")
# The suite's time goes to compiling tiny programs, and optimising their machine code does not pay.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")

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


@pytest.fixture(autouse=True, scope="module")
def _free_compiled_code():
    """Each compiled program holds memory mappings, of which a process may have only so many."""
    yield
    jax.clear_caches()


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield
