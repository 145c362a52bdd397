"""Set-up shared by the tests and the doctests."""

import gc
import importlib.util
import math
import os
import signal
import sys
from importlib.metadata import version
from unittest import mock

os.environ.setdefault("MPLBACKEND", "Agg")
os.environ.setdefault("JAX_TRACEBACK_IN_LOCATIONS_LIMIT", "0")  # Lowering need not copy pytest's deep stack.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Several processes share one GPU.
# Tests compile the same small programs again and again, also in the processes that they start.
# Each Python has its own folder: JAX compresses entries in another way on 3.14, and the others warn of those.
os.environ.setdefault(
    "JAX_COMPILATION_CACHE_DIR",
    os.path.join(os.path.dirname(__file__), ".jax_cache", sys.implementation.cache_tag),
)
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
# Half of the suite's time goes to compiling tiny programs, and good machine code does not pay for those.
# Set XLA_FLAGS, even to nothing, to test with the compiler's own settings.
os.environ.setdefault(
    "XLA_FLAGS",
    "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"
    " --xla_cpu_parallel_codegen_split_count=1"
    " --xla_gpu_deterministic_ops=true"  # Many tests compare the bits of two runs.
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
# A GPU multiplies float32 with 10 bits by default, and the tests' tolerances are for 23. The variable is for
# the processes that tests start.
if jax.default_backend() != "cpu":
    jax.config.update("jax_default_matmul_precision", "highest")
    os.environ["JAX_DEFAULT_MATMUL_PRECISION"] = "highest"

import layerseq as ls  # noqa: E402
from tests.helpers import compilations  # noqa: E402

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

if importlib.util.find_spec("torch") is None:  # The search for doctests imports every module.
    collect_ignore = ["layerseq/porting", "layerseq/upstream/torch.py", "tests/porting"]


def pytest_configure(config):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job ignores it.
    config.addinivalue_line("markers", "devices(count): needs so many devices of the default backend")
    config.addinivalue_line("markers", "cpu(reason): holds only where the default backend is the CPU")


def pytest_runtest_setup(item):
    backend = jax.default_backend()
    for mark in item.iter_markers("devices"):
        if jax.device_count() < mark.args[0]:
            pytest.skip(f"needs {mark.args[0]} devices, and the {backend} backend has {jax.device_count()}")
    for mark in item.iter_markers("cpu"):
        if backend != "cpu":
            pytest.skip(f"needs the CPU backend: {mark.args[0]}")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """Skips a test at the point where it asks for a larger mesh than there are devices for."""
    if jax.default_backend() == "cpu":
        return (yield)
    make_mesh = jax.make_mesh

    def make_or_skip(shape, *args, **kwargs):
        if math.prod(shape) > jax.device_count():
            pytest.skip(f"needs a mesh of {math.prod(shape)} devices, and there are {jax.device_count()}")
        return make_mesh(shape, *args, **kwargs)

    with mock.patch.object(jax, "make_mesh", make_or_skip):
        return (yield)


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
