"""What a Python function refers to, and whose code it is."""

import dis
import functools
import sys
from types import CellType, CodeType, FunctionType
from typing import Any, NamedTuple

# Packages whose code is taken never to change. Objects that they make are still read.
FRAMEWORKS = sys.stdlib_module_names | frozenset(
    [
        "IPython",
        "_pytest",
        "chex",
        "einops",
        "equinox",
        "flax",
        "grain",
        "hypothesis",
        "jax",
        "jaxlib",
        "jaxtyping",
        "keras",
        "layerseq",
        "matplotlib",
        "ml_dtypes",
        "numpy",
        "numpyro",
        "optax",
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


class _Missing:
    def __repr__(self) -> str:
        return "missing"


# Stands for an empty cell, an empty slot or an undefined global.
MISSING = _Missing()


def package_of(module: object) -> str:
    """The top-level package in a module's name."""
    return module.partition(".")[0] if isinstance(module, str) else ""


def is_framework(code: type | FunctionType) -> bool:
    """Whether a class or a function was written in one of `FRAMEWORKS`, whatever `functools.wraps` says."""
    module = code.__globals__.get("__name__") if isinstance(code, FunctionType) else code.__module__
    return package_of(module) in FRAMEWORKS


class Names(NamedTuple):
    """The names in some code and in the functions that it defines."""

    globals: tuple[str, ...]
    words: frozenset[str]  # globals, attributes, imports and strings


@functools.lru_cache(maxsize=4096)
def names_in(code: CodeType) -> Names:
    """The names that `code` mentions."""
    named = {i.argval for i in dis.get_instructions(code) if i.opname.endswith(("_GLOBAL", "LOAD_NAME"))}
    words = {*code.co_names, *(constant for constant in code.co_consts if isinstance(constant, str))}
    for inner in (names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType)):
        named.update(inner.globals)
        words.update(inner.words)
    return Names(tuple(sorted(words if "globals" in named else named)), frozenset(words))


def content(cell: CellType) -> Any:
    """What a closure cell holds, or `MISSING`."""
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def captured(function: FunctionType) -> dict[str, Any]:
    """What a function's closure holds, by name."""
    return dict(zip(function.__code__.co_freevars, map(content, function.__closure__ or ()), strict=True))
