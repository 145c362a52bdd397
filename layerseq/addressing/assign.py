"""`assign`."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from layerseq import paths
from layerseq.arrays import Array, Leaf, describe, is_array_type, is_key, require_not_held
from layerseq.autodiff.structure import require_module
from layerseq.checkpoint import weights
from layerseq.checkpoint.weights import Offer
from layerseq.containers import locations
from layerseq.errors import BadTypeError, BadValueError, StructureError
from layerseq.runtime.interrupts import uninterrupted
from layerseq.training.data.conversion import as_array
from layerseq.upstream import flax
from layerseq.upstream.traces import is_tracer

_SHOWN = 3
# Each kind of number can stand for those before it.
_KINDS = (jnp.bool_, jnp.integer, jnp.floating, jnp.complexfloating)


class Report(NamedTuple):
    """What `assign` did not set, as sorted lists of paths."""

    missing: list[str]  # the model has them, and the source does not
    unexpected: list[str]  # the source has them, and the model does not
    mismatched: list[str]  # both have them, with another shape or kind of number


def assign(
    model: nnx.Module,
    source: Mapping[str, Any] | nnx.Module | str | os.PathLike[str],
    strict: bool = True,
    *,
    under: str = "",
) -> Report:
    """Sets a model's parameters and statistics by path, in place: all that it takes or, if it fails, none.

    >>> model = ls.mlp([2, 4, 1], rngs=nnx.Rngs(0))
    >>> ls.assign(model, {"2/bias": [7.0], "extra": 1.0}, strict=False)
    Report(missing=['0/bias', '0/kernel', '2/kernel'], unexpected=['extra'], mismatched=[])
    >>> model[2].bias[...].tolist()
    [7.0]

    Values are copied exactly, into the dtype and the sharding that the model has. Freezing, train or eval
    mode and random streams stay. It runs no code from a file, and reads only the tensors that it takes.

    Args:
        model: Any NNX module.
        source: A mapping from path to array, another module, or the path of any safetensors file.
        strict: Whether the source must fit exactly, running statistics included. With False, it takes what
            fits.
        under: Takes only what lies under this path of the source, such as "model" in `fit`'s checkpoint.

    Returns:
        The paths that are `missing`, `unexpected` and `mismatched`.

    Raises:
        StructureError: If nothing fits, or with `strict` if anything does not.
        BadValueError: If a number is beyond the range of the dtype that the model has.
        CheckpointError: If the file is damaged.
    """
    require_module(model)
    targets = _arrays_of(model)
    with _offers(source) as everything:
        offers = _under(under, everything)
        taken, report = _match(targets, offers)
        if not taken or (strict and any(report)):
            raise StructureError(_complaint(report, targets, offers, bool(taken)))
        values = []
        for target, own in taken.items():
            array = _read(target, own)
            _require_in_range(array, target)
            values.append(_converted(array, target.value))
    for target in taken:
        flax.require_writable(target.variable)
    with uninterrupted():
        for target, value in zip(taken, values, strict=True):
            if target.variable is None:
                locations.at(model, target.path).set(value)
            else:
                target.variable.set_raw_value(value)
    return report


class _Target:
    """One array of a model, under its first path.

    An array outside any Variable may be left out by a source.
    """

    def __init__(self, path: str, variable: nnx.Variable[Any] | None, value: Any):
        self.path = path
        self.variable = variable
        self.value = value

    @property
    def is_parameter(self) -> bool:
        return isinstance(self.variable, nnx.Param)


def _arrays_of(model: nnx.Module) -> dict[str, _Target]:
    """The arrays of a model, a tied one at each of its paths. Random streams and sown values are left out."""
    found: dict[str, _Target] = {}
    tied: dict[int, _Target] = {}
    for visit in paths.traverse(model, _down_to_arrays, each_path=True):
        node = visit.value
        path = paths.join(visit.parts)
        value = _value_of(node)
        require_not_held([value])
        if isinstance(node, nnx.RngState | nnx.Intermediate):
            continue
        if isinstance(node, nnx.Variable):
            if is_array_type(type(value)):
                found[path] = tied.setdefault(id(node), _Target(path, node, value))
        elif isinstance(node, jax.Array | np.ndarray) and not is_key(node):
            found[path] = _Target(path, None, node)
    return found


def _down_to_arrays(visit: paths.Visit) -> list[paths.Child]:
    if isinstance(visit.value, nnx.Variable | jax.Array | np.ndarray):
        return []
    return paths.children(visit.value)


def _value_of(node: object) -> Any:
    if isinstance(node, nnx.Variable):
        return node.get_raw_value()
    return node


@contextlib.contextmanager
def _offers(source: Any) -> Iterator[dict[str, Offer]]:
    if isinstance(source, str | bytes | os.PathLike):
        with weights.offered(source) as offers:
            yield offers
    elif isinstance(source, nnx.Module):
        own = _arrays_of(source)
        # The paths of a tied array share one offer, so the model need take only one of them.
        offered = {id(target): _offer(target.value, path) for path, target in own.items()}
        yield {path: offered[id(target)] for path, target in own.items()}
    elif isinstance(source, Mapping):
        yield {path: _offer(value, path) for path, value in _flattened(source, ())}
    else:
        raise BadTypeError(
            f"source must be a mapping from path to array, a module or a file; got {describe(source)}."
        )


def _under(under: str, offers: dict[str, Offer]) -> dict[str, Offer]:
    if not under:
        return offers
    prefix = f"{under}/"
    return {path.removeprefix(prefix): offer for path, offer in offers.items() if path.startswith(prefix)}


def _flattened(mapping: Mapping[Any, Any], parts: paths.Parts) -> Iterator[tuple[str, Any]]:
    for key, value in mapping.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, (*parts, key))
        else:
            yield paths.join((*parts, key)), _value_of(value)


def _offer(value: Any, path: str) -> Offer:
    if not hasattr(value, "shape"):
        value = np.asarray(value)
    array = as_array(value, f"'{path}'")
    return Offer(array.shape, array.dtype, lambda: array)


def _match(
    targets: dict[str, _Target], offers: dict[str, Offer]
) -> tuple[dict[_Target, list[Offer]], Report]:
    """The offers that fit each target, of which a tied one may have several, and all that is left over."""
    common = [path for path in targets if path in offers]
    taken: dict[_Target, list[Offer]] = {}
    mismatched = []
    for path in common:
        if _fits(offers[path], targets[path].value):
            taken.setdefault(targets[path], []).append(offers[path])
        else:
            mismatched.append(path)
    # A tied array, on either side, is accounted for by any one of its paths.
    named = {targets[path] for path in common}
    used = {id(offers[path]) for path in common}
    unnamed = [target for target in targets.values() if target not in named]
    missing = {target.path for target in unnamed if target.variable is not None}
    unexpected = [path for path, offer in offers.items() if id(offer) not in used]
    return taken, Report(sorted(missing), sorted(unexpected), sorted(mismatched))


def _fits(offer: Offer, value: Any) -> bool:
    """Whether the shapes are equal, and a cast would lose nothing but precision."""
    dtype = jnp.result_type(value)
    if offer.shape != jnp.shape(value):
        return False
    for rank, kind in enumerate(_KINDS):
        if jnp.issubdtype(offer.dtype, kind):
            return any(jnp.issubdtype(dtype, wider) for wider in _KINDS[rank:])
    return False


def _read(target: _Target, offers: list[Offer]) -> Array:
    distinct = {id(offer): offer for offer in offers}
    first, *others = [offer.read() for offer in distinct.values()]
    if is_tracer(first):  # It has no values to compare.
        return first
    if not all(np.array_equal(first, other, equal_nan=True) for other in others):
        raise StructureError(
            f"'{target.path}' is tied to another path in the model, but the source has two values."
        )
    return first


def _require_in_range(array: Array, target: _Target) -> None:
    """Raises if the cast would wrap an integer around, or make a finite number infinite."""
    dtype = jnp.result_type(target.value)
    if isinstance(target.value, np.ndarray):
        dtype = target.value.dtype
    if array.dtype == jnp.bool_ or not array.size:
        return
    least, most = _range_of(dtype)
    least_given, most_given = _range_of(array.dtype)
    if least <= least_given and most_given <= most:
        return
    fix = "Give the model a wider dtype, or cast the source yourself with astype."
    if is_tracer(array):
        if jnp.issubdtype(dtype, jnp.integer):
            raise BadValueError(
                f"'{target.path}' is {array.dtype} in the source and {dtype} in the model, and a traced "
                f"value cannot be checked to fit. {fix}"
            )
        return
    values = np.asarray(array)
    if jnp.issubdtype(dtype, jnp.integer):
        beyond = [number for number in (int(values.min()), int(values.max())) if not least <= number <= most]
    else:
        with np.errstate(over="ignore"):
            beyond = list(values[np.isfinite(values) & ~np.isfinite(values.astype(dtype))][:1])
    if beyond:
        raise BadValueError(
            f"'{target.path}' has {beyond[0]} in the source, which does not fit the model's {dtype}. {fix}"
        )


def _range_of(dtype: np.dtype) -> tuple[float, float]:
    if jnp.issubdtype(dtype, jnp.integer):
        return int(jnp.iinfo(dtype).min), int(jnp.iinfo(dtype).max)
    return float(jnp.finfo(dtype).min), float(jnp.finfo(dtype).max)


def _converted(array: Array, old: Leaf) -> Array:
    """`array` in the dtype and the place of `old`, sharing no memory that can be written to."""
    if isinstance(old, np.ndarray) and not is_tracer(array):
        return np.array(array, old.dtype)
    array = _in_dtype(array, jnp.result_type(old))
    if is_tracer(array) or is_tracer(old):
        return jnp.asarray(array)
    sharding = _chosen_sharding(old)
    if sharding is not None:
        return jax.device_put(array, sharding)
    if isinstance(array, jax.Array) and array.committed:
        array = np.asarray(array)  # Only a trip through the host frees it from its device.
    return jax.device_put(array)


def _in_dtype(array: Array, dtype: np.dtype) -> Array:
    if isinstance(array, jax.Array):
        return jnp.asarray(array, dtype)
    return np.array(array, dtype)  # A copy, because JAX may take over NumPy's memory.


def _chosen_sharding(leaf: Leaf) -> jax.sharding.Sharding | None:
    """The sharding that `leaf` was given, or None if JAX is free to move it."""
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return leaf.sharding
    if isinstance(leaf, jax.Array) and leaf.committed:
        return leaf.sharding
    return None


def _complaint(report: Report, targets: dict[str, _Target], offers: dict[str, Offer], has_taken: bool) -> str:
    def listed(names: list[str], show: Callable[[str], str] = repr) -> str:
        text = ", ".join(map(show, names[:_SHOWN]))
        if len(names) > _SHOWN:
            text += f" and {len(names) - _SHOWN} more"
        return text

    def contrast(path: str) -> str:
        return f"'{path}' is {describe(offers[path])} there, and {describe(targets[path].value)} in the model"

    faults = []
    if report.missing:
        faults.append(f"it lacks {listed(report.missing)}.")
    if report.missing and not any(targets[path].is_parameter for path in report.missing):
        faults.append(
            "Running statistics and other state belong to a model as its parameters do: pass the other "
            "module itself, or ls.parameters(other, (nnx.Param, nnx.BatchStat))."
        )
    if report.unexpected:
        faults.append(
            f"The model has no {listed(report.unexpected)}.{paths.suggestion(report.unexpected[0], targets)}"
        )
    if report.mismatched:
        faults.append(f"{listed(report.mismatched, contrast)}.")
    if not has_taken:
        return " ".join(["nothing in the source fits the model:", *faults])
    return " ".join(["the source does not fit the model:", *faults, "To take what fits, pass strict=False."])
