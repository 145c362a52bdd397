"""`assign`."""

from typing import Any

import numpy as np
from flax import nnx

from layerseq import paths
from layerseq.addressing import casts, offered, torch_layout
from layerseq.addressing.offered import SourceLayout, WeightSource
from layerseq.addressing.report import Report, advice_on_layout, complaint
from layerseq.addressing.settable import Target, targets_of
from layerseq.arrays import Array
from layerseq.autodiff.structure import require_module
from layerseq.checkpoint.weights import Offer
from layerseq.containers import locations
from layerseq.errors import BadTypeError, BadValueError, StructureError, require_choice
from layerseq.ported.protocol import is_torch_module
from layerseq.upstream import flax
from layerseq.upstream.signals import uninterrupted
from layerseq.upstream.traces import is_tracer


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
    mode and random streams stay. It runs no code from a file, and reads only the tensors that it takes.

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
    with offered.opened(source) as everything:
        # What lies outside `under` need not be arrays, as in a checkpoint of PyTorch's.
        chosen = offered.offers_of(_under(under, everything, layout))
        offers, unexpected = _placed(model, targets, chosen, layout)
        taken, report = _match(targets, offers, unexpected)
        _require_unscaled(model, taken, unexpected, layout)
        if not taken or (strict and any(report)):
            raise StructureError(complaint(report, targets, offers, bool(taken), layout))
        values = []
        for target, own in taken.items():
            array = _read(target, own)
            casts.require_in_range(array, target)
            values.append(casts.converted(array, target.value))
    for target in taken:
        flax.require_writable(target.variable)
    with uninterrupted():
        for target, value in zip(taken, values, strict=True):
            if target.variable is None:
                locations.at(model, target.path).set(value)
            else:
                target.variable.set_raw_value(value)
    return report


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
        hint = paths.suggestion(under, parents - {""}) + advice_on_layout(list(entries), layout)
        raise StructureError(f"nothing in the source fits the model: it has nothing under '{under}'.{hint}")
    return found


def _placed(
    model: nnx.Module, targets: dict[str, Target], offers: dict[str, Offer], layout: SourceLayout
) -> tuple[dict[str, Offer], list[str]]:
    """The offers that the model has a path for, under that path, and the names of the others."""
    if layout == "torch":
        return torch_layout.translated(model, offers)
    placed = {path: offers[path] for path in targets if path in offers}
    used = set(map(id, placed.values()))
    return placed, [path for path, offer in offers.items() if id(offer) not in used]


def _match(
    targets: dict[str, Target], offers: dict[str, Offer], unexpected: list[str]
) -> tuple[dict[Target, list[Offer]], Report]:
    """The offers that fit each target, of which a tied one may have several, and all that is left over."""
    taken: dict[Target, list[Offer]] = {}
    mismatched = []
    for path, offer in offers.items():
        if casts.fits(offer, targets[path].value):
            taken.setdefault(targets[path], []).append(offer)
        else:
            mismatched.append(path)
    # A tied array is accounted for by any one of its paths.
    named = {targets[path] for path in offers}
    unnamed = [target for target in targets.values() if target not in named]
    missing = {target.path for target in unnamed if target.variable is not None}
    return taken, Report(sorted(missing), sorted(unexpected), sorted(mismatched))


def _require_unscaled(
    model: nnx.Module, taken: dict[Target, list[Offer]], unexpected: list[str], layout: SourceLayout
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
        target for target, offers in taken.items() if target.is_parameter and offers[0].dtype.itemsize == 1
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


def _read(target: Target, offers: list[Offer]) -> Array:
    distinct = {id(offer): offer for offer in offers}
    first, *others = [offer.read() for offer in distinct.values()]
    if is_tracer(first):  # It has no values to compare.
        return first
    if not all(np.array_equal(first, other, equal_nan=True) for other in others):
        raise StructureError(
            f"'{target.path}' is tied to another path in the model, but the source has two values."
        )
    return first
