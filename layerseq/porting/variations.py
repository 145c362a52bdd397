"""Records a module in both modes and at other sizes. One recording shows what it does for one input alone.

The port has one list of steps, so the `forward` must take the same ones each time.
"""

import contextlib
import inspect
import itertools
import math
import pickle
import random
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, NoReturn

import numpy as np
import torch
from torch import nn

from layerseq.arrays import Shape
from layerseq.containers.layers import flatten
from layerseq.errors import BadTypeError, LayerseqError
from layerseq.paths import Layer
from layerseq.ported.shapes import Reshape
from layerseq.porting import reference
from layerseq.porting.modules import BY_HAND, Conversion, refuse
from layerseq.porting.operations import Reshaping
from layerseq.porting.recording import Node, Recording, record

# A recording costs the same at any size. The first is a prime, which no other axis is likely to have.
_BATCH_SIZES = (1_000_003, 1, 2, 3, 4, 8, 16, 32, 64, 128, 256)
# One more has another remainder, by which padding may be computed.
_OTHER_SIZES: tuple[Callable[[int], int], ...] = (
    lambda size: size + 1,
    lambda size: size * 2,
    lambda size: size * 64,
    lambda size: math.ceil(size / 2),
    lambda size: 1,
)


class Program(NamedTuple):
    """What a `forward` does, with a layer for each reshape."""

    nodes: list[Node]
    # For each axis of the input, the size that the steps depend on, if any. None if they suit any input.
    sizes: tuple[int | None, ...] | None


@contextlib.contextmanager
def attributes_kept(root: nn.Module) -> Iterator[None]:
    """Afterwards, each module has its attributes and its mode again, whatever its `forward` has set."""
    before = [(vars(module), dict(vars(module))) for module in root.modules()]
    try:
        yield
    finally:
        for attributes, old in before:
            attributes.clear()
            attributes.update(old)


def program_of(root: nn.Module, x: torch.Tensor, conversion: Conversion) -> Program:
    """Raises unless one port can follow the module in both modes and at any batch size."""
    modes = conversion.modes

    def recorded(shape: Sequence[int], training: bool | None) -> Recording:
        for module, own in modes.items():
            module.training = own if training is None else training
        with _without_python_draws(root):
            return record(root, torch.empty(shape, dtype=x.dtype, device="meta"), conversion)

    def tried(shape: Sequence[int], training: bool | None = False) -> list[list[Node]]:
        """One recording, or none if the module itself fails there, as a BatchNorm does on one example."""
        try:
            return [recorded(shape, training).nodes]
        except LayerseqError:
            raise
        except Exception:  # The user's module may raise anything.
            return []

    try:
        evaluated = recorded(x.shape, False)
    except Exception as error:  # The same. It only gains a note.
        if not isinstance(error, LayerseqError):
            error.add_note(reference.FAILS_ITSELF)
        raise
    nodes = evaluated.nodes
    if all(module in conversion.classes or _is_plain_sequential(module) for module in modes):
        return Program(nodes, None)

    numbers = _numbers_in(root)
    _require_same(nodes, tried(x.shape), "from one call to the next")
    _require_same_numbers(root, numbers)
    shapes = [(size, *x.shape[1:]) for size in _BATCH_SIZES[: None if evaluated.reads_sizes else 1]]
    batches = [other for shape in shapes for other in tried(shape)]
    _require_same(nodes, batches, "at another batch size")
    trained = [other for shape in (x.shape, *shapes[:3]) for other in tried(shape, True)]
    present = [other for shape in (x.shape, shapes[0]) for other in tried(shape, None)]
    if not (trained and present):
        recorded(x.shape, True if present else None)  # It raises the module's own error.
    _require_same(nodes, trained + present, "in train mode than in eval mode")
    _follow_modes(nodes, trained[0], present[0])

    resized = [(axes, other) for axes, shape in _other_shapes(x.shape) for other in tried(shape)]
    resized = [(axes, other) for axes, other in resized if not _cuts_examples_up(nodes, other)]
    alike = [other for _, other in resized if _first_difference(nodes, other) is None]
    for number, node in enumerate(nodes):
        if isinstance(node.source, Reshaping):
            node.source = _reshape_for(number, [*batches, nodes, *trained], alike, node.source)
    unsuited = [
        axes for axes, other in resized if _first_difference(nodes, other) or not _reshapes_fit(nodes, other)
    ]
    if not unsuited:
        return Program(nodes, None)
    fixed = set(itertools.chain(*unsuited))
    return Program(nodes, tuple(size if axis in fixed else None for axis, size in enumerate(x.shape)))


def _is_plain_sequential(module: nn.Module) -> bool:
    return inspect.getattr_static(module, "forward") is nn.Sequential.forward


def _refuse(node: Node, fault: str) -> NoReturn:
    run = node.runs[-1]
    refuse(run.module, run.path, f"{fault}, which a port would not follow. {BY_HAND}", BadTypeError)


def _first_difference(nodes: list[Node], others: list[Node]) -> Node | None:
    numbers = {node: number for listed in (nodes, others) for number, node in enumerate(listed)}
    for ours, theirs in itertools.zip_longest(nodes, others):
        if ours is None or theirs is None:
            return ours or theirs
        if ours.key != theirs.key or list(map(numbers.get, ours.inputs)) != list(
            map(numbers.get, theirs.inputs)
        ):
            return max(ours, theirs, key=lambda node: (node.owner is None, len(node.runs)))
    return None


def _require_same(nodes: list[Node], recordings: Sequence[list[Node]], when: str) -> None:
    for others in recordings:
        node = _first_difference(nodes, others)
        if node is not None:
            _refuse(node, f"computes something else {when}")


def _numbers_in(root: nn.Module) -> dict[tuple[str, str], float]:
    attributes = [(path, *item) for path, module in reference.by_path(root) for item in vars(module).items()]
    return {
        (path, name): value
        for path, name, value in attributes
        if isinstance(value, int | float) and value == value
    }


def _require_same_numbers(root: nn.Module, before: dict[tuple[str, str], float]) -> None:
    """A counter may turn something on only after many calls."""
    for (path, name), value in _numbers_in(root).items():
        if before.get((path, name)) != value:
            fault = f"changes its attribute '{name}' at each call, which a port would not. {BY_HAND}"
            refuse(dict(reference.by_path(root))[path], path, fault, BadTypeError)


@contextlib.contextmanager
def _without_python_draws(root: nn.Module) -> Iterator[None]:
    """A draw may decide a branch, however seldom."""
    python, numpy = random.getstate(), np.random.get_state()
    yield
    if pickle.dumps((python, numpy)) != pickle.dumps((random.getstate(), np.random.get_state())):
        random.setstate(python)
        np.random.set_state(numpy)
        refuse(
            root,
            "",
            f"draws from Python's or NumPy's generator, which a port would not. {BY_HAND}",
            BadTypeError,
        )


def _follow_modes(evaluated: list[Node], trained: list[Node], present: list[Node]) -> None:
    """A functional dropout becomes a layer if it is on in train mode alone."""
    for node, in_training, now in zip(evaluated, trained, present, strict=True):
        if node.owner is not None or not hasattr(node.source, "p"):
            continue
        if node.source.training:
            _refuse(node, "calls dropout without training=self.training, and so also in eval mode")
        node.source = now.source if in_training.source.training else nn.Identity()


def _other_shapes(shape: Sequence[int]) -> Iterator[tuple[range, Shape]]:
    """Other shapes, each with the axes that have changed: one, all of an image's, or only their number."""
    single_axes = [range(axis, axis + 1) for axis in range(1, len(shape))]
    image = [range(2, len(shape))] if len(shape) > 3 else []
    for axes, resize in itertools.product(single_axes + image, _OTHER_SIZES):
        yield axes, tuple(resize(size) if axis in axes else size for axis, size in enumerate(shape))
    yield range(0), (*shape[:1], 2, *shape[1:])
    if len(shape) > 2:
        yield range(0), (shape[0], *shape[2:])


def _cuts_examples_up(nodes: list[Node], others: list[Node]) -> bool:
    """`x.view(-1, 320)` does so to a larger image. The module is not meant for that size."""

    def keeps_examples(node: Node) -> bool:
        return not isinstance(node.source, Reshaping) or node.shape[:1] == node.inputs[0].shape[:1]

    pairs = zip(nodes, others, strict=False)
    return any(keeps_examples(node) and not keeps_examples(other) for node, other in pairs)


def _reshapes_fit(nodes: list[Node], others: list[Node]) -> bool:
    pairs = zip(nodes, others, strict=True)
    return all(_fits(node.source, other) for node, other in pairs if isinstance(other.source, Reshaping))


def _fits(layer: Layer, node: Node) -> bool:
    """Whether the layer gives the shape that PyTorch's reshape gave."""
    before, after = node.inputs[0].shape, node.shape
    own = layer if isinstance(layer, Reshape) else Reshape(1, (-1,), 0)
    wanted = (*before[: own.leading], *own.sizes, *before[len(before) - own.trailing :])
    return len(wanted) == len(after) and all(
        size in (-1, found) for size, found in zip(wanted, after, strict=True)
    )


def _reshape_for(
    number: int, needed: list[list[Node]], welcome: list[list[Node]], reshaping: Reshaping
) -> Layer:
    """The layer that fits all `needed` recordings, and most of the others. It fixes the fewest sizes."""
    node = needed[0][number]
    before, after = node.inputs[0].shape, node.shape
    candidates: list[Layer] = []
    most = max(min(len(before), len(after)) - 1, 0)  # One axis of each remains between those that are kept.
    for leading in range(most, -1, -1):
        for trailing in range(most - leading, -1, -1):
            middle = range(leading, len(after) - trailing)
            for free in sorted(middle, key=lambda axis: (axis != reshaping.free_axis, after[axis] == 1)):
                sizes = tuple(-1 if axis == free else after[axis] for axis in middle)
                is_flatten = (leading, sizes, trailing) == (1, (-1,), 0)
                candidates.append(flatten if is_flatten else Reshape(leading, sizes, trailing))
    fitting = [layer for layer in candidates if all(_fits(layer, nodes[number]) for nodes in needed)]
    if not fitting:
        _refuse(node, "reshapes to sizes that depend on the batch size")
    return max(fitting, key=lambda layer: sum(_fits(layer, nodes[number]) for nodes in welcome))
