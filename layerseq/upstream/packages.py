"""Whose code a module is: a framework's, a library's, or the user's. Only the user's is watched.

A name alone does not tell, since users have their own `wave.py` and `rich.py`. So the place counts too.
"""

import functools
import os
import sys
import sysconfig
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any, Protocol, TypeGuard

# layerseq cannot run beside a user's module of one of these names.
_CORE = frozenset({"flax", "jax", "jaxlib", "layerseq", "ml_dtypes", "numpy", "optax"})
_FRAMEWORKS = frozenset(
    [
        "IPython",
        "_pytest",
        "chex",
        "einops",
        "equinox",
        "grain",
        "hypothesis",
        "ipykernel",
        "jaxtyping",
        "keras",
        "matplotlib",
        "numpyro",
        "orbax",
        "pandas",
        "pytest",
        "rich",
        "safetensors",
        "scipy",
        "sklearn",
        "tensorboard",
        "tensorboardX",
        "tensorflow",
        "torch",
        "tqdm",
        "transformers",
        "treescope",
        "typing_extensions",
        "wandb",
    ]
)
# Objects of these packages take output, and no result depends on them.
_SINKS = frozenset(
    [
        "IPython",
        "_io",
        "_pytest",
        "_thread",
        "asyncio",
        "concurrent",
        "hypothesis",
        "io",
        "ipykernel",
        "logging",
        "matplotlib",
        "multiprocessing",
        "queue",
        "_queue",
        "rich",
        "socket",
        "tensorboard",
        "tensorboardX",
        "tensorflow",
        "threading",
        "tqdm",
        "typing",
        "wandb",
    ]
)
_FEWEST_MODULES_OF_A_LIBRARY = 50


def package_of(module: object) -> str:
    """The top-level package in a module's name."""
    return module.partition(".")[0] if isinstance(module, str) else ""


def is_a(value: object, package: str, *names: str) -> bool:
    """Like `isinstance`, without importing the package. Without names, any of its classes counts."""
    bases = [base for base in type(value).__mro__ if package_of(base.__module__) == package]
    return any(base.__name__ in names or not names for base in bases)


def is_framework_module(name: object, file: str | None = None) -> bool:
    """Whether a module is of the standard library, or of a framework that layerseq knows."""
    package = package_of(name)
    if package in _CORE:
        return True
    if package in sys.stdlib_module_names:
        return _is_standard(file or _file_of(name))
    if package in _FRAMEWORKS:
        return _is_installed(file or _file_of(name)) or _is_large(package)
    return False


def is_library_module(name: object, file: str | None = None) -> bool:
    """Whether a module is of a large installed package that does not use JAX, such as SymPy.

    Following such code from name to name would take in all of it, and its caches.
    """
    return _is_installed(file or _file_of(name)) and _is_large_and_apart_from_jax(package_of(name))


def is_sink_module(name: str) -> bool:
    """Whether a module of this name, if it is a framework's, has objects that only take output."""
    return package_of(name) in _SINKS or name.startswith("torch.utils")


def _file_of(name: object) -> str | None:
    for candidate in (name, package_of(name)):
        module = sys.modules.get(str(candidate))
        file = getattr(module, "__file__", None)
        if file:
            return file
    return None


@functools.cache
def _is_installed(file: str | None) -> bool:
    if file is None:
        return False
    return not {"site-packages", "dist-packages"}.isdisjoint(Path(os.path.realpath(file)).parts)


@functools.cache
def _is_standard(file: str | None) -> bool:
    if file is None:  # It is built into Python.
        return True
    # Compiled modules lie beside the folder on Windows, in `DLLs`.
    is_inside = Path(os.path.realpath(file)).is_relative_to(os.path.realpath(sysconfig.get_path("stdlib")))
    return (is_inside or not file.endswith(".py")) and not _is_installed(file)


def _loaded_modules(package: str) -> list[ModuleType]:
    modules = list(sys.modules.items())
    return [module for name, module in modules if package_of(name) == package and type(module) is ModuleType]


@functools.cache
def _is_large(package: str) -> bool:
    return len(_loaded_modules(package)) >= _FEWEST_MODULES_OF_A_LIBRARY


@functools.cache
def _is_large_and_apart_from_jax(package: str) -> bool:
    if not _is_large(package):
        return False
    values = (value for module in _loaded_modules(package) for value in list(vars(module).values()))
    imported = {package_of(vars(value).get("__name__")) for value in values if type(value) is ModuleType}
    return imported.isdisjoint({"flax", "jax", "layerseq", "optax"})


class TorchModule(Protocol):
    """A `torch.nn.Module`, for code that must work without PyTorch."""

    def state_dict(self, *, keep_vars: bool = ...) -> Mapping[str, Any]: ...


def is_torch_module(value: object) -> TypeGuard[TorchModule]:
    """Whether `value` is a `torch.nn.Module`. There is none until someone has imported PyTorch."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.nn.Module)
