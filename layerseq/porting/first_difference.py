"""Finds the first layer of a model whose output differs from that of PyTorch's module at the same path.

A layer that agrees hands on PyTorch's output in place of its own. So rounding errors do not add up, and
the last layer is held to the same tolerance as the first.
"""

import collections
import contextlib
import functools
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from torch import nn

from layerseq import paths
from layerseq.addressing.torch_layout import TorchNames
from layerseq.arrays import Array, PyTree, describe, is_inexact
from layerseq.containers.layers import NORMS
from layerseq.containers.modes import set_mode
from layerseq.containers.tree import Place, tree
from layerseq.errors import BadValueError
from layerseq.inspection.observe import tap_every_layer
from layerseq.paths import Keywords, Layer, Private
from layerseq.porting import agreement, reference
from layerseq.porting.builders import epsilon_of
from layerseq.porting.reference import CallRecord, ModuleCall
from layerseq.training.data.conversion import batch_of, map_leaves, narrowed
from layerseq.upstream.traces import is_tracer

# A layer that is beyond the tolerance may only be ill-conditioned. So its input is perturbed by a rounding,
# `_TRIES` times, and it passes if its error is at most `_MARGIN` times the largest change in its output.
_MARGIN = 10
_TRIES = 6


# The usual causes of a difference, for the message of the error.
_WEIGHTS = 'ls.assign(model, module, layout="torch") puts the axes of its weights in order.'
_FLATTEN = "A flatten needs the channels first, as in PyTorch: move them there with jnp.moveaxis(x, -1, 1)."
_GELU = "PyTorch's GELU is by default the exact one, which is nnx.gelu with approximate=False."
_PADDING = (
    'Flax pads a convolution by "SAME" unless told otherwise, which with a stride is uneven: give it numbers.'
)
_BY_CLASS: dict[tuple[type, ...], str] = {
    (nn.Linear, nn.Embedding): _WEIGHTS,
    (nn.Conv1d, nn.Conv2d, nn.Conv3d): f"{_PADDING} {_WEIGHTS}",
    (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d): (
        "For PyTorch's padding p, Flax needs dilation * (size - 1) - p on both sides, with output_padding "
        f"added to the second. {_WEIGHTS}"
    ),
    (nn.Flatten,): _FLATTEN,
    (nn.GELU,): _GELU,
}
_FUNCTIONS = "Look at the functions that are called there, such as a GELU or a flatten."
_CHANNELS_LAST = "If the whole model takes or gives its channels last, pass channels_last=True."


class DifferenceError(Exception):
    """The `finding` says which layer differs and how, and the `cause` where to look."""

    def __init__(self, place: Place, fault: str, cause: str):
        name = f"the layer '{paths.join(place.parts)}'" if place.parts else "the model"
        self.finding = f"{name} ({paths.name_of(place.layer)}) {fault}."
        self.cause = cause


def compare(
    model: nnx.Module,
    module: nn.Module,
    args: tuple[Any, ...],
    kwargs: Keywords,
    *,
    channels_last: bool = False,
    skip: Collection[str] = (),
    rtol: float | None = None,
    names: Mapping[paths.Parts, str] | None = None,
) -> list[str]:
    """The paths of the layers that were compared, each after those inside it. Raises a `DifferenceError`.

    `names` has the path in `module` for each layer to compare; by default that is its own.
    """
    args, kwargs = input_for(module, (args, kwargs))
    copy = nnx.clone(model)
    set_mode(copy, evaluating=True)
    if names is None:
        name_of = TorchNames(copy)
        names = {place.parts: name_of(place.parts) for place in tree(copy).everything()}
    names = {parts: name for parts, name in names.items() if not _is_under(paths.join(parts), skip)}
    records = reference.record(module, args, kwargs, set(names.values()))
    _require_comparable_output(records[""].calls[0].output)

    dtypes = reference.float_dtypes(module)
    dtypes += [leaf.dtype for leaf in jax.tree.leaves(nnx.state(copy, nnx.Param)) if is_inexact(leaf)]
    paired = {parts: records[name] for parts, name in names.items() if name in records}
    comparison = _Comparison(paired, agreement.roundoff_of(dtypes), rtol, channels_last)
    if channels_last and np.ndim(args[0]) > 2:
        args = (np.moveaxis(args[0], 1, -1), *args[1:])
    try:
        with jax.default_matmul_precision("highest"):  # A GPU or a TPU multiplies float32 with fewer bits.
            return comparison.run(copy, *map_leaves(_in_jax, (args, kwargs)))
    except Exception as error:  # The user's model may raise anything. At most it gains a note.
        is_first_layer = not comparison.compared and not isinstance(error, DifferenceError)
        if is_first_layer and not channels_last and _has_flax_convolution(copy):
            error.add_note(_CHANNELS_LAST)
        raise


def input_for(module: nn.Module, given: PyTree) -> PyTree:
    """The arrays in NumPy, and floats in the dtype of the module's weights."""
    dtype = reference.float_dtypes(module)[0]
    return map_leaves(lambda leaf: _as_input(leaf, dtype), batch_of(given, "the input"))


def _as_input(leaf: object, dtype: np.dtype) -> object:
    if not isinstance(leaf, jax.Array | np.ndarray):
        return leaf
    return np.asarray(leaf, dtype if jnp.issubdtype(leaf.dtype, jnp.floating) else None)


def _in_jax(leaf: object) -> object:
    if not isinstance(leaf, np.ndarray):
        return leaf
    return jnp.asarray(narrowed(leaf, "the input"))


def _is_under(path: str, parents: Collection[str]) -> bool:
    return any(f"{path}/".startswith(f"{parent}/") for parent in parents)


def _require_comparable_output(output: PyTree) -> None:
    """Raises for an output of PyTorch's that a wrong port would match too."""
    arrays = [array for array in agreement.arrays_in(output) if array.size]
    if not arrays:
        raise BadValueError(
            "the PyTorch module gives no values for this input, so there is nothing to compare."
        )
    if any(np.isnan(np.asarray(array)).any() for array in arrays):
        raise BadValueError(
            "the PyTorch module itself gives NaN for this input, which would hide a difference. Pass another."
        )


def _is_traced(tree: PyTree) -> bool:
    return any(map(is_tracer, jax.tree.leaves(tree)))


class _ReachedError(Exception):
    """Ends a run at the layer that it was made for."""


class _Comparison(Private):
    """Pairs the n-th call of a module with the n-th call of the layers at its paths."""

    def __init__(
        self, paired: dict[paths.Parts, CallRecord], roundoff: float, rtol: float | None, channels_last: bool
    ):
        self._paired = paired
        self._roundoff = roundoff
        self._rtol = agreement.default_rtol(roundoff) if rtol is None else rtol
        self._channels_last = channels_last
        self._calls: collections.Counter[CallRecord] = collections.Counter()
        self.compared: list[str] = []
        self._is_paused = False
        self._handed_on: list[PyTree] = []  # by each call that was compared

    def run(self, model: nnx.Module, args: tuple[Any, ...], kwargs: Keywords) -> list[str]:
        self._given = model, args, kwargs
        self._drop_unequal_counts(model, args, kwargs)
        tap_every_layer(nnx.clone(model), self._compare)(*args, **kwargs)
        return list(dict.fromkeys(self.compared))

    def _drop_unequal_counts(self, model: nnx.Module, args: tuple[Any, ...], kwargs: Keywords) -> None:
        """Leaves out a module, such as a shared ReLU, that the port calls more or less often."""
        counts: collections.Counter[CallRecord] = collections.Counter()

        def count(place: Place, call: Callable[..., Any], args: tuple[Any, ...], kwargs: Keywords) -> PyTree:
            output = call(*args, **kwargs)
            if place.parts in self._paired and not _is_traced(output):
                counts[self._paired[place.parts]] += 1
            return output

        has_failed = False
        try:
            tap_every_layer(nnx.clone(model), count)(*args, **kwargs)
        except Exception:
            # The user's model may raise anything, perhaps because an earlier layer gave a wrong shape. The
            # next run reports that layer, or else raises this error again.
            has_failed = True
        for parts, record in list(self._paired.items()):
            lacking = len(record.calls) - counts[record]
            if lacking < 0 or (lacking > 0 and not has_failed):
                del self._paired[parts]

    def _compare(
        self, place: Place, call: Callable[..., Any], args: tuple[Any, ...], kwargs: Keywords
    ) -> PyTree:
        output = call(*args, **kwargs)
        record = self._paired.get(place.parts)
        if self._is_paused or record is None or _is_traced(output):
            return output
        theirs = record.calls[self._calls[record]]
        self._calls[record] += 1
        epsilon = _other_epsilon(place.layer, record.module)
        if epsilon:
            raise DifferenceError(place, epsilon, "Build it with PyTorch's.")
        pairs = agreement.pairs_of(output, theirs.output)
        is_whole = not place.parts
        if is_whole and len(pairs) < max(len(agreement.arrays_in(output)), 1):
            fault = f"gives {describe(output)}, and PyTorch's gives {describe(theirs.output)}"
            raise DifferenceError(place, fault, "Return only arrays that it has, by key or in order.")
        for number, (actual, expected) in enumerate(pairs):
            form = self._nearest_form(place, actual, expected)
            noise = functools.partial(self._noise, functools.partial(call, **kwargs), args, theirs, number)
            earlier_noise = functools.partial(self._earlier_noise, actual, theirs, number)
            name = type(record.module).__name__
            if form is None:
                fault = f"gives {describe(actual)}, and PyTorch's {name} gives {describe(expected)}"
            elif not any(self._is_near(actual, form, args, each) for each in (noise, earlier_noise)):
                fault = f"differs from PyTorch's {name} by up to {agreement.gap(actual, form).max():.2g}"
            else:
                if output is actual:
                    output = jnp.asarray(form.astype(actual.dtype))
                continue
            raise DifferenceError(place, fault, self._cause(place, record, args, theirs, actual.shape))
        if pairs and not is_whole:
            self.compared.append(paths.join(place.parts))
        self._handed_on.append(output)
        return output

    def _nearest_form(self, place: Place, actual: Array, expected: Array) -> np.ndarray | None:
        """`expected` in the layout of `actual`. Only `channels_last` moves the whole model's axes."""
        if place.parts:
            forms = agreement.forms_of(expected, actual.shape)
        else:
            layouts = agreement.layouts_of(expected) if self._channels_last else [np.asarray(expected)]
            forms = [form for form in layouts if form.shape == actual.shape]
        return min(forms, key=lambda form: agreement.gap(actual, form).max(initial=0), default=None)

    def _is_near(
        self, actual: Array, expected: Array, args: tuple[Any, ...], noise: Callable[[], np.ndarray]
    ) -> bool:
        excess = agreement.excess(actual, expected, args, self._rtol)
        if not excess.any():
            return True
        moves = noise()
        return bool((excess <= _MARGIN * (moves + agreement.typical_size(moves, excess > 0))).all())

    def _noise(
        self, call: Callable[..., Any], args: tuple[Any, ...], theirs: ModuleCall, number: int
    ) -> np.ndarray:
        """How far a rounding of the first input moves each entry of an output: far, where terms cancel."""
        # Further inputs are often masks, which a layer may compare with 1.
        perturbed = [
            (*agreement.perturbed(args[:1], self._roundoff, seed), *args[1:]) for seed in range(_TRIES)
        ]
        self._is_paused = True
        try:
            outputs = [call(*inputs) for inputs in (args, *perturbed)]
        finally:
            self._is_paused = False
        plain, *others = [agreement.pairs_of(output, theirs.output)[number][0] for output in outputs]
        return _largest_moves(plain, others)

    def _earlier_noise(self, actual: Array, theirs: ModuleCall, number: int) -> np.ndarray:
        """The same for a rounding of all that was handed on: terms may cancel between two layers too."""
        outputs = [output for seed in range(_TRIES) for output in self._perturbed_output(seed)]
        others = [agreement.pairs_of(output, theirs.output)[number][0] for output in outputs]
        return _largest_moves(actual, others)

    def _perturbed_output(self, seed: int) -> list[PyTree]:
        """The present call's output in such a run of the model, if that comes so far."""
        model, args, kwargs = self._given
        earlier = collections.deque(self._handed_on)
        reached = []

        def hand_on(
            place: Place, call: Callable[..., Any], args: tuple[Any, ...], kwargs: Keywords
        ) -> PyTree:
            output = call(*args, **kwargs)
            if place.parts not in self._paired or _is_traced(output):
                return output
            if earlier:
                return agreement.perturbed(earlier.popleft(), self._roundoff, seed)
            reached.append(output)
            raise _ReachedError

        first = agreement.perturbed(args[:1], self._roundoff, seed)
        with contextlib.suppress(_ReachedError):
            tap_every_layer(nnx.clone(model), hand_on)(*first, *args[1:], **kwargs)
        return reached

    def _cause(
        self,
        place: Place,
        record: CallRecord,
        args: tuple[Any, ...],
        theirs: ModuleCall,
        shape: tuple[int, ...],
    ) -> str:
        """Where to look: at the layer, at the code before it, or at the place of the channels."""
        if not place.parts:
            first, *moved = agreement.layouts_of(agreement.arrays_in(theirs.output)[0])
            if first.shape != shape and any(form.shape == shape for form in moved):
                return _CHANNELS_LAST
            return _advice_for(record.module)
        for actual, expected in agreement.pairs_of(args, theirs.inputs)[:1]:
            forms = agreement.forms_of(expected, actual.shape)
            if not any(self._is_within_rtol(actual, form) for form in forms):
                start = f"'{self.compared[-1]}'" if self.compared else "the model's input"
                return f"Its input differs already, so the cause lies between {start} and it. {_FUNCTIONS}"
            channels_last = agreement.layouts_of(expected)[-1]
            if _is_flax_convolution(place.layer) and not self._is_within_rtol(actual, channels_last):
                return f"It takes its channels last, but got them first. {_CHANNELS_LAST}"
        return _advice_for(record.module)

    def _is_within_rtol(self, actual: Array, expected: Array) -> bool:
        return (
            actual.shape == expected.shape
            and not agreement.excess(actual, expected, actual, self._rtol).any()
        )


def _largest_moves(plain: Array, others: list[Array]) -> np.ndarray:
    """For each entry. `plain` is compared with itself too, since there may be no others."""
    gaps = np.array([agreement.gap(other, plain) for other in (plain, *others)])
    return np.nan_to_num(gaps, posinf=0).max(axis=0)


def _is_flax_convolution(layer: object) -> bool:
    """Whether a layer is known to take its channels last."""
    return type(layer) in (nnx.Conv, nnx.ConvTranspose)


def _has_flax_convolution(model: nnx.Module) -> bool:
    return any(_is_flax_convolution(node) for _, node in paths.walk(model))


def _advice_for(module: nn.Module) -> str:
    """What to look at where the port of `module` gives another output for the same input."""
    for classes, advice in _BY_CLASS.items():
        if isinstance(module, classes):
            return advice
    if next(module.children(), None) is not None:
        return f"The layers in it that were compared agree. {_FUNCTIONS}"
    return "Compare its settings and its weights."


def _other_epsilon(layer: Layer, module: nn.Module) -> str | None:
    """Says so if two norms have different epsilons. At a variance near 1, the outputs would not show it."""
    if not isinstance(layer, NORMS) or not hasattr(module, "eps"):
        return None
    theirs = epsilon_of(module)
    if math.isclose(layer.epsilon, theirs, rel_tol=0.01):
        return None
    return f"has the epsilon {layer.epsilon:g}, and PyTorch's has {theirs:g}"
