"""`save` and `load`: a model with its architecture in one file, which is safe to load, unlike a pickle."""

import os
import warnings
from collections.abc import Iterable
from typing import Any

import jax

from layerseq.arrays import Array
from layerseq.checkpoint import file, tensors
from layerseq.checkpoint.decode import Decoder, rebuild
from layerseq.checkpoint.encode import Description
from layerseq.checkpoint.fill import fill
from layerseq.checkpoint.names import Resolver
from layerseq.errors import BadTypeError, BadValueError, UsageError
from layerseq.upstream.traces import is_tracing

FilePath = str | os.PathLike[str]
_SHOWN = 3  # how many places a warning names


def save(path: FilePath, obj: Any) -> None:
    """Writes modules, optimizers and plain values to one safetensors file, atomically.

    >>> ls.save(folder / "model.safetensors", ls.mlp([2, 4, 1], rngs=nnx.Rngs(0)))
    >>> len(ls.load(folder / "model.safetensors"))
    3

    Under `jax.distributed`, every process must call it.

    Args:
        path: A local file. Its folder is made if need be.
        obj: A module, an optimizer, or lists, tuples and dicts of these and of plain values. A lambda or a
            local class cannot be rebuilt from a file: all weights are saved, with a warning that loading
            needs `into=`.

    Raises:
        StorageError: If the file cannot be written. An earlier file there is untouched.
        BadValueError: If `path` is a URL, or an array is abstract.
    """
    unloadable = write(path, obj)
    if unloadable:
        places = ", ".join(unloadable[:_SHOWN])
        if len(unloadable) > _SHOWN:
            places += f" and {len(unloadable) - _SHOWN} more"
        warnings.warn(
            f"{places} cannot be rebuilt from a file. The weights are saved, "
            "but loading them will need into=: ls.load(path, into=model).",
            stacklevel=2,
        )


def write(path: FilePath, obj: Any) -> list[str]:
    """Saves `obj`, and returns the places in it that will need `into=`."""
    target = file.as_path(path)
    description, stored = described(obj)
    file.write(target, description.architecture, stored)
    return description.unloadable


def described(obj: Any) -> tuple[Description, dict[str, Array]]:
    """The description of an object, and its tensors by name."""
    if is_tracing():
        raise UsageError("save cannot run inside jit or another transform, where arrays have no values.")
    description = Description(obj)
    description.require_all_weights()
    concrete = {}
    for name, array in description.arrays.items():
        if isinstance(array, jax.ShapeDtypeStruct):
            raise BadValueError(f"'{name}' is abstract, and has no values to save.")
        concrete[name] = array
    return description, {name: tensors.to_tensor(array) for name, array in concrete.items()}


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

    Args:
        path: A file that `save` or `fit` wrote.
        into: An object of exactly the saved architecture, to fill in place. If it does not fit, it is
            untouched.
        allow: Your own classes and functions that the file may name.
        abstract: Gives shapes and dtypes in place of arrays, and reads no weights.
        device: Where the arrays go. One that a sharding cannot divide is replicated on its mesh.
        tx: The Optax transformation of the optimizers in the file, or a list with one for each. Without
            it they load too, but cannot step.

    Returns:
        The saved object, or `into` with the file's plain values in it.

    Raises:
        CheckpointError: If the file is damaged, foreign or too new, or names code that is not allowed.
        StructureError: If `into` or `tx` does not fit the file.
        MissingFileError: If there is no file.
    """
    source = file.as_path(path)
    if into is not None and (abstract or tx is not None):
        raise BadValueError("into= has its own arrays and transformations; it excludes abstract= and tx=.")
    if not isinstance(device, jax.Device | jax.sharding.Sharding | None):
        raise BadTypeError(f"device must be a jax.Device or a Sharding, got {device!r}.")
    with file.opened(source) as reader:
        if into is None:
            return rebuild(reader, allow, abstract, device, tx)
        return fill(reader, into, allow, device)


def peek(path: FilePath, key: str) -> Any:
    """One plain value of a saved dict, or None if the file has no such entry."""
    with file.opened(file.as_path(path)) as reader:
        match reader.architecture["root"]:
            case ["dict", keys, entries] if key in keys:
                return Decoder(reader, Resolver([], ()), False, None).plain(entries[keys.index(key)])
    return None
