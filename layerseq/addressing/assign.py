"""`assign` takes weights from a source that need not have the model's architecture, as `load` demands.

Each kind of source (a mapping, a module of Flax or PyTorch, or files) becomes a dict of arrays that have not
been read yet. Those are matched by path and shape, so only the ones that are taken are read, and the model
is written last, when every check has passed.
"""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Literal, NamedTuple

import numpy as np
from flax import nnx

from layerseq import paths
from layerseq.addressing import casts, torch_layout
from layerseq.addressing.settable import Target, targets_of, value_of
from layerseq.arrays import Array, describe
from layerseq.autodiff.structure import require_module
from layerseq.checkpoint import weights
from layerseq.checkpoint.weights import LazyArray
from layerseq.containers import locations
from layerseq.errors import BadTypeError, BadValueError, StructureError, require_choice
from layerseq.training.data import columns
from layerseq.training.data.conversion import as_array
from layerseq.upstream import flax
from layerseq.upstream.packages import TorchModule, is_torch_module
from layerseq.upstream.signals import uninterrupted
from layerseq.upstream.traces import is_tracer

WeightSource = Mapping[str, Any] | nnx.Module | TorchModule | str | os.PathLike[str]
SourceLayout = Literal["torch"] | None
_SHOWN = 3  # how many paths an error names


class Report(NamedTuple):
    """What `assign` did not set, as sorted lists of paths."""

    missing: list[str]  # the model has them, and the source does not
    unexpected: list[str]  # the source has them, and the model does not
    mismatched: list[str]  # both have them, with another shape or kind of number


def assign(
    model: nnx.Module,
    source: WeightSource,
    strict: bool = True,
    *,
    under: str = "",
    layout: SourceLayout = None,
) -> Report:
    """Sets a model's parameters and statistics by path, in place: all that it takes or, if it fails, none.

    >>> model = ls.mlp([2, 4, 1], rngs=nnx.Rngs(0))
    >>> ls.assign(model, {"2/bias": [7.0], "extra": 1.0}, strict=False)
    Report(missing=['0/bias', '0/kernel', '2/kernel'], unexpected=['extra'], mismatched=[])
    >>> model[2].bias[...].tolist()
    [7.0]

    Values are copied exactly, into the dtype and the sharding that the model has. Freezing, train or eval
    mode and random streams stay. The names of the columns that a source was trained on come along. It runs no
    code from a file, and reads only the tensors that it takes.

    Args:
        model: Any NNX module.
        source: A mapping from path to array, another module, any safetensors file, a Hugging Face index of
            shards, or a folder with one of these.
        strict: Whether the source must fit exactly, running statistics included. With False, it takes what
            fits.
        under: Takes only what lies under this path of the source, such as "model" in `fit`'s checkpoint.
        layout: "torch" for a PyTorch module, its `state_dict`, or a file of that. Dots become slashes, and
            names and axes follow from the class of each of the model's layers.

    Returns:
        The paths that are `missing`, `unexpected` and `mismatched`.

    Raises:
        StructureError: If nothing fits, or with `strict` if anything does not.
        BadValueError: If a number is beyond the range of the dtype that the model has, or a weight is
            quantised with a scale.
        CheckpointError: If the file is damaged.
    """
    require_module(model)
    _require_layout(source, layout)
    targets = targets_of(model)
    with _opened(source) as everything:
        # What lies outside `under` need not be arrays, as in a checkpoint of PyTorch's.
        chosen = _lazy_arrays(_under(under, everything, layout))
        arrays, unexpected = _by_model_path(model, targets, chosen, layout)
        taken, report = _match(targets, arrays, unexpected)
        _require_unscaled(model, taken, unexpected, layout)
        if not taken or (strict and any(report)):
            raise StructureError(_mismatch_message(report, targets, arrays, bool(taken), layout))
        values = []
        for target, own in taken.items():
            array = _read(target, own)
            casts.require_in_range(array, target)
            values.append(casts.converted(array, target.value))
    for target in taken:
        flax.require_writable(target.variable)
    names = _column_names(source, under.rstrip("/")) if _sets_input_layer(model, taken) else ()
    with uninterrupted():
        if names:
            columns.give_names(model, names)
        for target, value in zip(taken, values, strict=True):
            if target.variable is None:
                locations.at(model, target.path).set(value)
            else:
                target.variable.set_raw_value(value)
    return report


def _sets_input_layer(model: nnx.Module, taken: Iterable[Target]) -> bool:
    """Whether the weights that read the input are among these. The names of the columns belong to those."""
    own = [node for _, node in paths.walk(columns.input_layer_of(model)) if isinstance(node, nnx.Param)]
    # A bias fits any input.
    readers = [variable for variable in own if np.ndim(value_of(variable)) > 1] or own
    return not readers or not {id(target.variable) for target in taken}.isdisjoint(map(id, readers))


def _column_names(source: WeightSource, under: str) -> columns.Names:
    """Those of the frames that the source was trained on."""
    if isinstance(source, str | bytes | os.PathLike):
        return weights.attribute_under(source, under, paths.COLUMNS) or ()
    if isinstance(source, nnx.Module):
        return columns.names_of(locations.at(source, under).value if under else source)
    return ()


def _require_layout(source: WeightSource, layout: SourceLayout) -> None:
    if layout is None:
        if is_torch_module(source):
            raise BadTypeError(
                'the source is a PyTorch module, whose names and axes differ: pass layout="torch".'
            )
        return
    require_choice("layout", layout, "torch")
    if isinstance(source, nnx.Module):
        raise BadTypeError("the source is an NNX module, which has Flax's names and axes: leave out layout.")


def _under(under: str, entries: dict[str, Any], layout: SourceLayout) -> dict[str, Any]:
    """The entries below the path `under`, with that prefix taken off their names."""
    if layout == "torch":
        under = torch_layout.slashed(under)
        entries = {torch_layout.slashed(name): entry for name, entry in entries.items()}
    under = under.rstrip("/")
    if not under:
        return entries
    prefix = f"{under}/"
    found = {path.removeprefix(prefix): entry for path, entry in entries.items() if path.startswith(prefix)}
    if not found:
        parents = {path.rpartition("/")[0] for path in entries} | {path.partition("/")[0] for path in entries}
        hint = paths.suggestion(under, parents - {""}) + _advice_on_layout(list(entries), layout)
        raise StructureError(f"nothing in the source fits the model: it has nothing under '{under}'.{hint}")
    return found


def _by_model_path(
    model: nnx.Module, targets: dict[str, Target], arrays: dict[str, LazyArray], layout: SourceLayout
) -> tuple[dict[str, LazyArray], list[str]]:
    """The source's arrays that the model has a path for, under that path, and the names of the others."""
    if layout == "torch":
        return torch_layout.translated(model, arrays)
    placed = {path: arrays[path] for path in targets if path in arrays}
    used = set(map(id, placed.values()))
    return placed, [path for path, array in arrays.items() if id(array) not in used]


def _match(
    targets: dict[str, Target], arrays: dict[str, LazyArray], unexpected: list[str]
) -> tuple[dict[Target, list[LazyArray]], Report]:
    """The arrays that fit each target (several, if it is tied), and a report of all that is left over."""
    taken: dict[Target, list[LazyArray]] = {}
    mismatched = []
    for path, array in arrays.items():
        if casts.fits(array, targets[path].value):
            taken.setdefault(targets[path], []).append(array)
        else:
            mismatched.append(path)
    # A tied array is accounted for by any one of its paths.
    named = {targets[path] for path in arrays}
    unnamed = [target for target in targets.values() if target not in named]
    missing = {target.path for target in unnamed if target.variable is not None}
    return taken, Report(sorted(missing), sorted(unexpected), sorted(mismatched))


def _require_unscaled(
    model: nnx.Module, taken: dict[Target, list[LazyArray]], unexpected: list[str], layout: SourceLayout
) -> None:
    """Raises if an 8-bit weight would be taken without what lies beside it, which may be its scale.

    Each quantiser has its own name for that, such as `weight_scale`, `SCB` or `weight.absmax`.
    """
    beside = {}
    for name in unexpected:
        layer, _, last = name.rpartition("/")
        if last != "bias":
            beside[layer] = name
    narrow = [
        target for target, arrays in taken.items() if target.is_parameter and arrays[0].dtype.itemsize == 1
    ]
    if not beside or not narrow:
        return
    name_of = torch_layout.TorchNames(model) if layout == "torch" else paths.join
    for target in narrow:
        *parts, last = target.path.split("/")
        for place in (parts, [*parts, last], [*parts, "weight"]):
            scale = beside.get(name_of(tuple(place)))
            if scale is not None:
                raise BadValueError(
                    f"'{target.path}' is {taken[target][0].dtype} in the source, and the model has no place "
                    f"for '{scale}' beside it. If that is its scale, its values alone are wrong: take the "
                    "weights from before quantising, or apply the scale. Else leave it out of a dict."
                )


def _read(target: Target, arrays: list[LazyArray]) -> Array:
    """The one value for a target. If it is tied, the arrays under all its paths must be equal."""
    distinct = {id(array): array for array in arrays}
    first, *others = [array.read() for array in distinct.values()]
    if is_tracer(first):  # It has no values to compare.
        return first
    if not all(np.array_equal(first, other, equal_nan=True) for other in others):
        raise StructureError(
            f"'{target.path}' is tied to another path in the model, but the source has two values. "
            "Pass a dict with only one of them, or untie the model's layers."
        )
    return first


@contextlib.contextmanager
def _opened(source: WeightSource) -> Iterator[dict[str, Any]]:
    """The source's entries by name: arrays, lazy arrays, or whatever else a mapping holds."""
    if isinstance(source, str | bytes | os.PathLike):
        with weights.open_weights(source) as arrays:
            yield arrays
    elif isinstance(source, nnx.Module):
        own = targets_of(source)
        shared = {id(target): _lazy_array(target.value, path) for path, target in own.items()}
        yield {path: shared[id(target)] for path, target in own.items()}
    elif is_torch_module(source):
        state = source.state_dict(keep_vars=True)  # Without it, tied weights would be two objects.
        shared = {id(tensor): _lazy_array(tensor, name) for name, tensor in state.items()}
        yield {name: shared[id(tensor)] for name, tensor in state.items()}
    elif isinstance(source, Mapping):
        yield dict(_flattened(source, ()))
    else:
        raise BadTypeError(
            "source must be a mapping from path to array, a module, a file or a folder; "
            f"got {describe(source)}."
        )


def _lazy_arrays(entries: dict[str, Any]) -> dict[str, LazyArray]:
    """Each entry as a lazy array. One that is tied in a module is the same object under all its names."""
    return {name: _lazy_array(entry, name) for name, entry in entries.items()}


def _flattened(mapping: Mapping[Any, Any], parts: paths.Parts) -> Iterator[tuple[str, Any]]:
    for key, value in mapping.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, (*parts, key))
        else:
            yield paths.join((*parts, key)), value_of(value)


def _lazy_array(value: Any, path: str) -> LazyArray:
    if isinstance(value, LazyArray):
        return value
    if not hasattr(value, "shape"):
        value = np.asarray(value)
    array = as_array(value, f"'{path}'")
    return LazyArray(array.shape, array.dtype, lambda: array)


def _mismatch_message(
    report: Report,
    targets: dict[str, Target],
    arrays: dict[str, LazyArray],
    has_taken: bool,
    layout: SourceLayout,
) -> str:
    """How the source and the model differ, and what to do about it."""

    def contrast(path: str) -> str:
        there = "there" if layout is None else "there, with its axes in Flax's order"
        return (
            f"'{path}' is {describe(arrays[path])} {there}, and {describe(targets[path].value)} in the model"
        )

    advice = _advice_on_layout(report.unexpected, layout)
    if not has_taken:
        advice += _advice_on_under(report.unexpected, targets)
    faults = ["the source does not fit the model:" if has_taken else "nothing in the source fits the model:"]
    if report.missing:
        faults.append(f"it lacks {_listed(report.missing)}.")
    if report.missing and layout is None and not any(targets[path].is_parameter for path in report.missing):
        faults.append(
            "Running statistics and other state belong to a model as its parameters do: pass the other "
            "module itself, or ls.parameters(other, (nnx.Param, nnx.BatchStat))."
        )
    if report.unexpected:
        hint = advice or paths.suggestion(report.unexpected[0], targets)
        faults.append(f"The model has no {_listed(report.unexpected)}.{hint}")
    if report.mismatched:
        faults.append(f"{_listed(report.mismatched, contrast)}.")
    if has_taken and not advice:
        faults.append("To take what fits, pass strict=False, and read the report that it returns.")
    return " ".join(faults)


def _advice_on_layout(names: list[str], layout: SourceLayout) -> str:
    """A sentence, with a space before it, if these names look like PyTorch's."""
    if layout is None and any("." in name or name == "weight" for name in names):
        return ' If these are PyTorch\'s names, pass layout="torch".'
    return ""


def _advice_on_under(names: list[str], targets: dict[str, Target]) -> str:
    """A sentence, with a space before it, if the model's layers seem to lie one level down in the source."""
    own = {path.partition("/")[0] for path in targets}
    for name in names:
        first, _, rest = name.partition("/")
        if first not in own and rest.partition("/")[0] in own:
            return f" If the model's layers lie under '{first}' there, add that to under=."
    return ""


def _listed(names: list[str], show: Callable[[str], str] = repr) -> str:
    text = ", ".join(map(show, names[:_SHOWN]))
    if len(names) > _SHOWN:
        text += f" and {len(names) - _SHOWN} more"
    return text
