"""`save` and `load`."""

import contextlib
import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import jax

from layerseq.checkpoint import file, tensors
from layerseq.checkpoint.decode import Decoder, rebuild
from layerseq.checkpoint.encode import Description
from layerseq.checkpoint.fill import fill
from layerseq.checkpoint.names import Resolver
from layerseq.errors import BadTypeError, BadValueError, CheckpointError, LayerseqError, UsageError
from layerseq.upstream.traces import is_tracing

FilePath = str | os.PathLike[str]


def save(path: FilePath, obj: Any) -> None:
    """Writes modules, optimizers and plain values to one safetensors file, atomically.

    >>> ls.save(folder / "model.safetensors", ls.mlp([2, 4, 1], rngs=nnx.Rngs(0)))
    >>> len(ls.load(folder / "model.safetensors"))
    3

    A lambda or a local class cannot be rebuilt from a file. All weights are saved all the same, with a
    warning that loading will need `into=`. Under `jax.distributed`, every process must call it.
    """
    if unloadable := write(path, obj):
        more = f" and {len(unloadable) - 3} more" if len(unloadable) > 3 else ""
        warnings.warn(
            f"{', '.join(unloadable[:3])}{more} cannot be rebuilt from a file. The weights are saved, "
            "but loading them will need into=: ls.load(path, into=model).",
            stacklevel=2,
        )


def write(path: FilePath, obj: Any) -> list[str]:
    """Saves `obj`, and returns the places in it that will need `into=`."""
    target = file.as_path(path)
    if is_tracing():
        raise UsageError("save cannot run inside jit or another transform, where arrays have no values.")
    description = Description(obj)
    for name, array in description.arrays.items():
        if isinstance(array, jax.ShapeDtypeStruct):
            raise BadValueError(f"'{name}' is abstract, and has no values to save.")
    file.write(
        target, description.architecture, {n: tensors.to_tensor(a) for n, a in description.arrays.items()}
    )
    return description.unloadable


def load(
    path: FilePath,
    *,
    into: Any = None,
    allow: Iterable[Any] = (),
    abstract: bool = False,
    device: jax.Device | jax.sharding.Sharding | None = None,
    tx: Any = None,
) -> Any:
    """The object that `save` wrote. Loading runs no code that the file chooses.

    >>> model = ls.mlp([2, 4, 1], rngs=nnx.Rngs(0))
    >>> ls.save(folder / "run.safetensors", (model, ls.Optimizer(model, optax.adam(1e-3))))
    >>> model, optimizer = ls.load(folder / "run.safetensors", tx=optax.adam(1e-3))

    `allow` lists your own classes and functions that the file may name. `tx` is the Optax transformation of
    the optimizers in the file, or a list with one for each. `into` fills an existing object of exactly the
    saved architecture, or raises and leaves it untouched. `abstract=True` gives shapes and dtypes in place
    of arrays. `device` places the arrays; one that a sharding cannot divide is replicated on its mesh.
    """
    source = file.as_path(path)
    if into is not None and (abstract or tx is not None):
        raise BadValueError("into= has its own arrays and transformations; it excludes abstract= and tx=.")
    if not isinstance(device, jax.Device | jax.sharding.Sharding | None):
        raise BadTypeError(f"device must be a jax.Device or a Sharding, got {device!r}.")
    with _opened(source) as reader:
        if into is None:
            return rebuild(reader, allow, abstract, device, tx)
        return fill(reader, into, allow, device)


def read(path: FilePath, into: Any, before_writing: Callable[[Any], None]) -> None:
    """Loads into an object. `before_writing` sees the result first, and may refuse it by raising."""
    with _opened(file.as_path(path)) as reader:
        fill(reader, into, (), None, before_writing)


@contextlib.contextmanager
def _opened(source: Path) -> Iterator[file.Reader]:
    """A reader, with any fault of the file as a `CheckpointError`."""
    try:
        with file.opened(source) as reader:
            yield reader
    except (LayerseqError, MemoryError, jax.errors.JaxRuntimeError):
        raise
    except RecursionError:
        raise CheckpointError(
            f"'{source}' nests values more than {file.MOST_NESTING} deep, the limit."
        ) from None
    except Exception as error:
        raise CheckpointError(f"'{source}' cannot be loaded, and may be corrupt: {error!r}.") from error


def peek(path: FilePath, key: str) -> Any:
    """One plain value of a saved dict, or None if the file has no such entry."""
    with _opened(file.as_path(path)) as reader:
        match reader.architecture["root"]:
            case ["dict", keys, entries] if key in keys:
                return Decoder(reader, Resolver([], ()), False, None).value(entries[keys.index(key)])
    return None
