"""The fixed table of classes and functions that a file may name.

Importing whatever a file names, as pickle does, would let it run any code. So a name is found only in this
table, or among the objects that the caller passes as `allow=`. A name of the second kind has a colon in it:
`module:qualname`.
"""

import functools
import importlib
import inspect
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from layerseq.containers.branches import Parallel, Splat, Zip
from layerseq.containers.layers import DropPath, flatten
from layerseq.containers.merges import add, agree, concat, first
from layerseq.containers.sequential import Residual, Sequential
from layerseq.containers.switch import Switch
from layerseq.errors import BadTypeError, CheckpointError
from layerseq.optim.optimizer import Optimizer
from layerseq.ported import activations, linear, norms, operators, resampling, shapes

_REGISTERED: dict[str, Any] = {
    f"layerseq.{item.__name__}": item
    for item in (
        Sequential,
        Residual,
        Parallel,
        Zip,
        Splat,
        Switch,
        Optimizer,
        add,
        agree,
        concat,
        first,
        DropPath,
        flatten,
    )
}
_PORTED = (
    *(linear.Conv, linear.ConvTranspose, linear.Embed, linear.Unembed),
    *(norms.BatchNorm, norms.GroupNorm, norms.InstanceNorm, norms.LayerNorm, norms.RMSNorm),
    *(norms.ChannelDropout, activations.absolute, activations.Clamp, activations.Normalize),
    *(activations.LeakyReLU, activations.PReLU, activations.Hardtanh, activations.Softplus),
    *(activations.Softmax, activations.In32Bits),
    *(shapes.MaxPool, shapes.AvgPool, shapes.AdaptivePool, shapes.Flatten, shapes.Unflatten, shapes.Reshape),
    *(resampling.Pad, resampling.PixelShuffle, resampling.Upsample),
    *(operators.WithNumber, operators.Combine, operators.Constant, operators.Index, operators.Piece),
    *(operators.Largest, operators.RequireSizes),
)
_REGISTERED.update({f"layerseq.ported.{item.__name__}": item for item in _PORTED})
# A function with one of these in its name may read or write outside the model, so no file may name it.
_TOUCH_FILES = ("load", "save", "from", "file", "print", "feed")
_NNX_EXTRAS = (
    "avg_pool max_pool min_pool dot_product_attention dot_product_attention_with_rope make_attention_mask "
    "make_causal_mask Carry All Any Not Everything Nothing OfType PathContains WithTag"
)
_NUMPYRO = "numpyro."


def register(prefix: str, *items: Any) -> None:
    """Adds layerseq's own classes to the table."""
    _REGISTERED.update({f"{prefix}.{item.__name__}": item for item in items})
    _table.cache_clear()


def _public(prefix: str, namespace: Any) -> Iterator[tuple[str, Any]]:
    for name, item in sorted(vars(namespace).items()):
        if not name.startswith("_") and callable(item):
            yield f"{prefix}.{name}", item


def _entries() -> Iterator[tuple[str, Any]]:
    """Names and objects. An object with several names is saved under the first."""
    yield from _REGISTERED.items()
    yield from _jax_entries()
    yield "types.SimpleNamespace", types.SimpleNamespace
    for kind in (bool, int, float, complex):
        yield kind.__name__, kind
    for scalar in (*np.sctypeDict.values(), jnp.bfloat16.dtype.type):
        yield f"numpy.{scalar.__name__}", scalar
    yield from _nnx_entries()


def _jax_entries() -> Iterator[tuple[str, Any]]:
    libraries = {
        "jax.numpy": jnp,
        "jax.nn": jax.nn,
        "jax.nn.initializers": jax.nn.initializers,
        "jax.numpy.fft": jnp.fft,
        "jax.numpy.linalg": jnp.linalg,
        "jax.scipy.special": jax.scipy.special,
        "jax.lax": jax.lax,
        "jax.checkpoint_policies": jax.checkpoint_policies,
    }
    for prefix, library in libraries.items():
        for name, item in _public(prefix, library):
            is_dtype = isinstance(getattr(item, "dtype", None), np.dtype)
            if isinstance(item, type) and not is_dtype:
                continue
            if not any(word in name for word in _TOUCH_FILES):
                yield name, item
    yield "jax.lax.Precision", jax.lax.Precision


def _nnx_entries() -> Iterator[tuple[str, Any]]:
    for name in _NNX_EXTRAS.split():
        if name in vars(nnx):  # Not every Flax version has them all.
            yield f"nnx.{name}", vars(nnx)[name]
    for name, item in (*_public("nnx", nnx), *_public("nnx.metrics", nnx.metrics)):
        if not (isinstance(item, type) and issubclass(item, nnx.Pytree | nnx.Variable)):
            continue
        yield name, item
        # A layer keeps its default functions, and some of them have no public name.
        for parameter in inspect.signature(item.__init__).parameters.values():
            if isinstance(parameter.default, types.FunctionType):
                yield f"{name}.{parameter.name}", parameter.default


def _numpyro_entries() -> Iterator[tuple[str, Any]]:
    try:
        from numpyro import distributions
    except ImportError:
        return
    bases = (
        distributions.Distribution,
        distributions.constraints.Constraint,
        distributions.transforms.Transform,
    )
    for module in (distributions, distributions.constraints, distributions.transforms):
        for name, item in sorted(vars(module).items()):
            # Instances too: NumPyro compares constraints such as `real` by identity.
            kind = item if isinstance(item, type) else type(item)
            if issubclass(kind, bases):
                yield _NUMPYRO + name, item


class _Table(NamedTuple):
    items: dict[str, Any]  # by name
    names: dict[int, str]  # by the id of the item


@functools.cache
def _table(with_numpyro: bool) -> _Table:
    entries = list(_entries())
    if with_numpyro:
        entries.extend(_numpyro_entries())
    names: dict[int, str] = {}
    for name, item in entries:
        names.setdefault(id(item), name)
    return _Table(dict(entries), names)


def builtin_name(item: object) -> str | None:
    """The name of `item` in the table, or None."""
    # Nothing of NumPyro's exists until it is imported, so a save need not import it.
    return _table("numpyro" in sys.modules).names.get(id(item))


def user_name(item: object) -> str:
    """The name under which `allow=` finds `item`."""
    module = getattr(item, "__module__", None)
    qualname = getattr(item, "__qualname__", type(item).__name__)
    return f"{module}:{qualname}"


def is_findable(item: object) -> bool:
    """Whether its name leads to `item` itself, and not to a function that it wraps, or to nothing."""
    module, _, qualname = user_name(item).partition(":")
    found: object = sys.modules.get(module)
    for part in qualname.split("."):
        found = getattr(found, part, None)
    return found is item


def _allowed_items(allow: object) -> list[object]:
    items = [allow]
    # An Enum class is iterable too, but is meant as one item.
    if isinstance(allow, Iterable) and not isinstance(allow, str | type):
        items = list(allow)
    for item in items:
        if not callable(item):
            raise BadTypeError(f"allow= takes classes and functions themselves, got {item!r}.")
    return items


def _candidates(name: str, allowed: list[object]) -> list[object]:
    """The distinct items that a user's name may stand for."""
    matches = [item for item in allowed if user_name(item) == name]
    if not matches:
        # A class from a script is in `__main__` for one program, and in a module for the next.
        qualname = name.partition(":")[2]
        matches = [item for item in allowed if user_name(item).partition(":")[2] == qualname]
    distinct = {id(item): item for item in matches}
    return list(distinct.values())


class Resolver:
    """Finds the objects for a file's names, in the table and among those that the caller allows."""

    def __init__(self, wanted: list[str], allow: Iterable[Any]):
        importlib.import_module("layerseq.flows")  # It adds its classes to the table when it is first used.
        allowed = _allowed_items(allow)
        needs_numpyro = any(name.startswith(_NUMPYRO) for name in wanted)
        table = _table(needs_numpyro).items
        self.found: dict[str, Any] = {}
        for name in wanted:
            if name in table:
                self.found[name] = table[name]
            elif ":" in name:
                candidates = _candidates(name, allowed)
                if len(candidates) == 1:
                    self.found[name] = candidates[0]
        self._wanted = wanted

    def require_all(self) -> None:
        """Raises, with the `allow=` to write, if a name was not found."""
        missing = [name for name in self._wanted if name not in self.found]
        unknown = [name for name in missing if ":" not in name]
        if unknown:
            raise CheckpointError(
                f"the file names {unknown[0]!r}, which is not in layerseq's table here, and allow= is only "
                "for your own code. It may need a newer JAX, Flax or layerseq, or NumPyro."
            )
        if missing:
            short = [name.rpartition(":")[2].rpartition(".")[2] for name in self._wanted if ":" in name]
            raise CheckpointError(
                f"the file names code that is not allowed: {', '.join(missing)}. "
                f"If you trust it, import it and pass allow=[{', '.join(short)}]."
            )

    def __call__(self, name: str) -> Any:
        if name not in self.found:
            raise CheckpointError(
                f"the file names {name!r}, which is neither in layerseq's table nor in allow=."
            )
        return self.found[name]
