"""Set-up shared by the tests and the doctests."""

import gc
import os
from importlib.metadata import version

os.environ.setdefault("MPLBACKEND", "Agg")
os.environ.setdefault("JAX_TRACEBACK_IN_LOCATIONS_LIMIT", "0")  # Lowering need not copy pytest's deep stack.
# Half of the suite's time goes to compiling tiny programs, and good machine code does not pay for those.
# Set XLA_FLAGS, even to nothing, to test with the compiler's own settings.
os.environ.setdefault(
    "XLA_FLAGS",
    "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"
    " --xla_cpu_parallel_codegen_split_count=1"
    + " --xla_cpu_use_fusion_emitters=false"
    * version("jaxlib").startswith("0.10."),
)

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx
from hypothesis import HealthCheck, settings

jax.config.update("jax_num_cpu_devices", 4)

import layerseq as ls  # noqa: E402
from tests.helpers import compilations  # noqa: E402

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
def _compiled():
    """The names of the programs that were compiled since JAX's caches were last cleared."""
    gc.freeze()  # The collector need not walk what was imported.
    gc.set_threshold(20_000)
    with compilations() as names:
        yield names


@pytest.fixture(autouse=True, scope="module")
def _free_compiled_code(_compiled):
    """Each compiled program holds memory mappings, of which a process may have only so many.

    Under JAX 0.10 it also slows every later compilation: after 2,400 programs, one takes twice as long.
    """
    yield
    if len(_compiled) > (700 if jax.__version__.startswith("0.10.") else 2500):
        jax.clear_caches()
        _compiled.clear()


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield
