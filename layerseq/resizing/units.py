"""`ls.units`: prunes, grows or resets a layer's units in all the arrays and optimizers that have them.

An edit computes and checks everything before it writes, so that one which fails changes nothing.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx

from layerseq.arrays import Leaf, Shape, describe, require_not_held
from layerseq.compiler import Graph
from layerseq.devices import placed_like
from layerseq.errors import (
    BadIndexError,
    BadTypeError,
    BadValueError,
    StructureError,
    UsageError,
    require_count,
)
from layerseq.optim import reshaping
from layerseq.optim.moves import FRESH, Change, Move, moved
from layerseq.resizing.example import Attributes, Example
from layerseq.resizing.fresh import Fresh, has_incoming, is_drawn, squares_by_unit, with_donors
from layerseq.resizing.group import UnitGroup
from layerseq.resizing.layouts import labels_of, sources_of
from layerseq.resizing.places import kernel_at, output_axis
from layerseq.resizing.retracing import stand_ins_at, step_using_width
from layerseq.resizing.sizes import resized_bare_norms
from layerseq.resizing.unreached import require_unshared
from layerseq.upstream import flax
from layerseq.upstream.signals import uninterrupted
from layerseq.upstream.traces import is_tracing

UnitIndex = int | slice | Sequence[int] | np.ndarray | jax.Array


def units(
    model: nnx.Module,
    path: str,
    /,
    *inputs: Any,
    axis: int | None = None,
    call: Callable[..., Any] | None = None,
    outputs: bool = False,
    **kwargs: Any,
) -> "Units":
    """A layer's output units, to prune, reorder, grow or reset in every array that carries them.

    >>> rngs, x = nnx.Rngs(0), jnp.ones((1, 2))
    >>> model = ls.Sequential(nnx.Linear(2, 8, rngs=rngs), nnx.relu, nnx.Linear(8, 1, rngs=rngs))
    >>> units = ls.units(model, "0", x)
    >>> len(units), units.paths
    (8, ('0/bias', '0/kernel', '2/kernel'))

    The arrays are found from a trace of the call, which computes nothing and changes nothing.

    Args:
        model: Any NNX module.
        path: The path of a layer with a kernel or an embedding table, or of a Variable.
        *inputs: Arguments for the call. Of arrays, only the shapes and dtypes matter.
        axis: The axis of that kernel on which the units lie: by default that of its outputs, which in a
            layer of your own is the last or the first. An attention's heads are axis 1 of its `query`.
        call: `call(model, *inputs, **kwargs)` is traced in place of the model's own call. With it, one trace
            can reach layers that no single call does.
        outputs: Whether the units may be the model's outputs, as the classes of a classifier are.
        **kwargs: Keywords for the call.

    Raises:
        StructureError: If the units reach the model's input, its output without `outputs`, a constant, or an
            operation without a rule, or if a layer that the call does not reach may read them.
        UsageError: Inside a transform or `ls.hold`.
    """
    if not isinstance(model, nnx.Module):
        raise BadTypeError(f"the model must be an NNX module, got {describe(model)}.")
    if call is not None and not callable(call):
        raise BadTypeError(f"call must be a function of the model and the inputs, got {describe(call)}.")
    if call is None and not callable(model):
        raise BadTypeError(f"{type(model).__name__} cannot be called. Pass call=lambda model, x: ...")
    if not isinstance(outputs, bool):
        raise BadTypeError(
            f"outputs must be True or False, got {describe(outputs)}. For a keyword of your model, use call=."
        )
    _require_eager()
    kernel = kernel_at(model, path)
    require_not_held([flax.value_of(kernel)])
    rank = np.ndim(flax.value_of(kernel))
    example = Example(model, call, inputs, kwargs, outputs)
    if axis is None:
        axis = output_axis(model, path) if rank > 1 else -1
    if axis is None:
        return _output_units(example, kernel, rank, path)
    if isinstance(axis, bool) or not hasattr(axis, "__index__"):
        raise BadTypeError(f"axis must be a whole number, got {axis!r}.")
    if not -rank <= axis < rank:
        raise BadIndexError(f"axis {axis} is out of range for '{path}', whose array has {rank} axes.")
    return Units(example, kernel, int(axis) % rank, path)


def _output_units(example: Example, kernel: nnx.Variable[Any], rank: int, path: str) -> "Units":
    """A user's kernel may have its outputs last, as in Flax, or first, as in PyTorch. The trace tells."""
    refusals = []
    for axis in (rank - 1, 0):
        try:
            found = Units(example, kernel, axis, path)
        except StructureError as error:
            refusals.append(f"On axis {axis} of its kernel: {error}")
            continue
        group = found._group
        leaf, _ = group.start
        has_units_on_two_axes = len(group.members[leaf]) > 1  # Then it both reads them and gives them.
        if group.start not in group.roles.outgoing or has_units_on_two_axes:
            return found
        refusals.append(f"Axis {axis} of its kernel reads units: if you mean those, pass axis={axis}.")
    raise StructureError(f"'{path}' has no output units that can be edited. " + " ".join(refusals))


class Units:
    """The units of one layer, as `ls.units` gives them. Its edits change the model in place.

    >>> rngs, x = nnx.Rngs(0), jnp.ones((1, 2))
    >>> model = ls.Sequential(nnx.Linear(2, 8, rngs=rngs), nnx.relu, nnx.Linear(8, 1, rngs=rngs))
    >>> units = ls.units(model, "0", x)
    >>> units.keep(units.norms().argsort()[-4:])
    >>> units.grow(2, rngs=rngs)
    >>> len(units), model[2].in_features
    (6, 6)

    Every `ls.Optimizer` of the parameters follows. An edit that fails changes nothing. The object stays with
    its layer through other edits of the model, after which it traces the call again.
    """

    def __init__(self, example: Example, kernel: nnx.Variable[Any], axis: int, path: str):
        self._example, self._kernel, self._axis, self._path = example, kernel, axis, path
        with Graph.LOCK:
            self._find()
            self._graph.forget_values()
        reshaping.study(self._group.variables())

    def __len__(self) -> int:
        with self._current() as group:
            return group.units_in(self._count)

    def __repr__(self) -> str:
        return f"<units of '{self._path}'>"

    @property
    def paths(self) -> tuple[str, ...]:
        """The path of each array that carries the units, in the model's order. A tied one has its first."""
        with self._current() as group:
            return tuple(place.path for leaf, place in group.places.items() if leaf in group.members)

    @property
    def blocks(self) -> np.ndarray:
        """The numbers of the units, with a row for those that an edit must take together.

        Behind a reshape, a row is an attention head or an image's channel: `units.keep(units.blocks[:2])`.
        Otherwise each unit has a row of its own.
        """
        with self._current() as group:
            return group.blocks(self._count)

    def norms(self) -> np.ndarray:
        """For each unit, the L2 norm of its incoming weights times that of its outgoing ones.

        >>> model = ls.Sequential(nnx.Linear(1, 2, rngs=nnx.Rngs(0)), nnx.Linear(2, 1, rngs=nnx.Rngs(1)))
        >>> model[0].kernel[...], model[1].kernel[...] = jnp.array([[2.0, 3]]), jnp.array([[4.0], [0]])
        >>> ls.units(model, "0", jnp.ones(1)).norms().tolist()
        [8.0, 0.0]

        It is zero for a unit that nothing reads, and stays the same if one side is scaled up and the other
        down. Incoming weights are kernels and tables, without biases, norm scales and statistics. Where the
        units have only one of the sides, it is that side's norm. The units of a block share the block's.
        """
        with self._current() as group:
            sides: dict[bool, np.ndarray] = {}
            for leaf, layouts in group.members.items():
                for axis, layout in layouts.items():
                    is_outgoing = (leaf, axis) in group.roles.outgoing
                    if is_outgoing or is_drawn(group, leaf) or (leaf, axis) == group.start:
                        squares = squares_by_unit(
                            self._graph.leaves[leaf], axis, labels_of(layout, self._count)
                        )
                        sides[is_outgoing] = sides.get(is_outgoing, 0) + squares
            blocks = group.blocks(self._count)
            norms = np.empty(blocks.size)
            norms[blocks] = np.sqrt(np.prod(list(sides.values()), axis=0))[:, None]
            return norms

    def keep(self, index: UnitIndex, *, exact: bool = True) -> None:
        """Keeps these units, in this order, and removes the others.

        >>> model = ls.Sequential(nnx.Linear(1, 4, rngs=nnx.Rngs(0)), nnx.Linear(4, 1, rngs=nnx.Rngs(1)))
        >>> ls.units(model, "0", jnp.ones(1)).keep([3, 0])
        >>> model[1].kernel.shape
        (2, 1)

        A LayerNorm, a softmax or a mean across the units then covers those that remain.

        Args:
            index: Positions without repeats, a Boolean mask, or a slice. At least one unit must remain.
            exact: With False, the code may also compute other numbers from the width, such as
                `1 / sqrt(width)`, which changes what the remaining units give.
        """
        with self._current():
            kept = self._whole_blocks(index)
            if not len(kept):
                raise BadValueError("keep must leave at least one unit.")
            self._edit(kept, exact)

    def grow(
        self, n: int, *, rngs: nnx.Rngs, init: nnx.Initializer | None = None, exact: bool = True
    ) -> None:
        """Adds units at the end, with fresh incoming and zero outgoing weights, which keeps the function.

        >>> model = ls.Sequential(nnx.Linear(1, 4, rngs=nnx.Rngs(0)), nnx.Linear(4, 1, rngs=nnx.Rngs(1)))
        >>> ls.units(model, "0", jnp.ones(1)).grow(2, rngs=nnx.Rngs(2))
        >>> model[1].kernel[4:].tolist()
        [[0.0], [0.0]]

        Args:
            n: How many. Of blocks, it must make whole ones.
            rngs: Its `params` stream gives one key.
            init: An initializer for the incoming kernels, such as `nnx.initializers.he_normal()`. Without
                one, fresh weights have the size of the present ones.
            exact: With False, the function may change, as it must with a LayerNorm across the units.
        """
        n = require_count("n", n, least=0)
        _require_draws(rngs, init)
        with self._current() as group:
            size = group.units_in(1)
            if n % size:
                raise BadValueError(
                    f"a reshape puts the units of '{self._path}' in blocks of {size}, and {n} more would cut "
                    f"one. Add a multiple of {size}."
                )
            if n:
                self._edit(np.append(np.arange(self._count), np.full(n // size, FRESH)), exact, rngs, init)

    def reset(
        self, index: UnitIndex, *, rngs: nnx.Rngs, init: nnx.Initializer | None = None, exact: bool = True
    ) -> None:
        """Makes these units new ones, as `grow` would. The model then computes what it would without them.

        >>> model = ls.Sequential(nnx.Linear(1, 4, rngs=nnx.Rngs(0)), nnx.Linear(4, 1, rngs=nnx.Rngs(1)))
        >>> ls.units(model, "0", jnp.ones(1)).reset([1], rngs=nnx.Rngs(2))
        >>> model[1].kernel[1].tolist()
        [0.0]

        Only the first reset of a layer makes a step compile again, so it can run every few steps.

        Args:
            index: Positions without repeats, a Boolean mask, or a slice. It may choose none.
            rngs: Its `params` stream gives one key.
            init: As for `grow`.
            exact: With False, the fresh weights may affect the output, as they must with a LayerNorm across
                the units.
        """
        _require_draws(rngs, init)
        with self._current():
            sources = np.arange(self._count)
            sources[self._whole_blocks(index)] = FRESH
            if FRESH in sources:
                self._edit(sources, exact, rngs, init)

    def _whole_blocks(self, index: UnitIndex) -> np.ndarray:
        """The blocks that have these units, in the order in which they are first named."""
        blocks = self._group.blocks(self._count)
        size = blocks.shape[1]
        owners = blocks.ravel().argsort()[_chosen(index, blocks.size)] // size
        chosen, firsts, counts = np.unique(owners, return_index=True, return_counts=True)
        if (counts < size).any():
            raise BadValueError(
                f"a reshape puts the units of '{self._path}' in blocks of {size}, and this edit would cut "
                f"block {chosen[counts < size][0]}. Choose whole ones, as in units.blocks[[0, 2]]."
            )
        return chosen[firsts.argsort()]

    def _find(self) -> None:
        graph = self._example.graph()
        require_not_held(graph.leaves)
        self._group = UnitGroup(self._example, graph, self._kernel, self._axis, self._path)
        self._count = self._group.count
        # A step with a constant that depends on the width. It is remembered, because an edit back to the
        # width of the group's trace would show no difference from that trace.
        self._step_using_width: int | None = None
        self._watch_over(graph)

    def _watch_over(self, graph: Graph) -> None:
        self._graph = graph
        self._watch = self._graph.watch()
        self._shapes = _shapes_in(self._graph)

    @contextlib.contextmanager
    def _current(self) -> Iterator[UnitGroup]:
        """The group of the model as it is now. Outside the block, the graph keeps no weights alive."""
        _require_eager()
        with Graph.LOCK:
            try:
                self._graph.read_values()
                require_not_held(self._graph.leaves)
                if self._watch.changed() or _shapes_in(self._graph) != self._shapes:
                    self._find()
                yield self._group
            finally:
                self._graph.forget_values()

    def _edit(
        self,
        sources: np.ndarray,
        exact: bool,
        rngs: nnx.Rngs | None = None,
        init: nnx.Initializer | None = None,
    ) -> None:
        """`sources` has, for each block after the edit, its present position or `FRESH`."""
        group = self._group
        fresh, fixed_sources = None, sources
        if rngs is not None:
            if exact:
                self._require_output_unchanged()
            fresh = Fresh(group, nnx.clone(rngs).params(), init)  # The stream moves only if the edit is made.
            fixed_sources = with_donors(group, self._graph.leaves, self._count, sources)
        values = {}
        changes = []
        for leaf, layouts in group.members.items():
            own, new = (fixed_sources, None) if group.is_fixed(leaf) else (sources, fresh)
            moves = tuple(Move(axis, sources_of(one, self._count, own)) for axis, one in layouts.items())
            values[leaf] = self._moved(leaf, moves, len(sources), new)
            variable = group.places[leaf].variable
            if variable is not None:
                changes.append(Change(variable, moves, values[leaf]))
        attributes: Attributes = ()
        if len(sources) != self._count:
            attributes = self._checked_sizes(values, len(sources), exact)
        require_unshared(self._example.model, [change.variable for change in changes], self._path)
        write_optimizers = reshaping.prepare(changes)
        with uninterrupted():
            if rngs is not None:
                rngs.params()
            write_optimizers()
            self._graph.replace(values)
            for module, sizes in attributes:
                vars(module).update(sizes)
            if len(sources) != self._count or self._watch.changed():
                self._count = len(sources)
                self._graph.forget_values()  # The group may still refer to it.
                self._watch_over(self._example.graph())

    def _moved(self, leaf: int, moves: tuple[Move, ...], count: int, fresh: Fresh | None) -> Any:
        old: Any = self._graph.leaves[leaf]
        array = np.asarray(old)
        entries = np.zeros(())
        if fresh is not None:
            entries = fresh.entries(leaf, array, moves, self._group.shape(leaf, count))
        array = moved(array, moves, entries)
        if not isinstance(old, jax.Array):
            return array
        try:
            return placed_like(array, old)
        except ValueError as error:
            path = self._group.places[leaf].path
            problem = f"'{path}' would have the shape {array.shape}, which its sharding cannot divide"
            advice = f"Choose a number of units that fits {old.sharding}."
            raise self._group.refusal(problem, advice) from error

    def _checked_sizes(self, values: dict[int, Leaf], count: int, exact: bool) -> Attributes:
        example, graph, group = self._example, self._graph, self._group
        stand_ins = stand_ins_at(example, graph, group, count)._replace(leaves=values)
        step = step_using_width(example, graph, group, count, stand_ins)
        if step is not None:
            self._step_using_width = step
        if exact and self._step_using_width is not None:
            self._refuse_inexact(
                self._step_using_width, "uses a number that the code computes from the width"
            )
        return [*stand_ins.attributes, *resized_bare_norms(example, graph, stand_ins)]

    def _require_output_unchanged(self) -> None:
        if self._group.roles.mixing:
            self._refuse_inexact(self._group.roles.mixing[0], "combines the new units with the others")
        if not has_incoming(self._group):
            problem = "their incoming weights are also their outgoing ones, and at zero they could not learn"
            advice = "Pass exact=False to the edit for fresh ones, which change the output."
            raise self._group.refusal(problem, advice)

    def _refuse_inexact(self, step: int, problem: str) -> None:
        where = self._example.describe(self._graph, step)
        advice = "Pass exact=False to grow, reset or keep, to let that change the output."
        raise self._group.refusal(f"{where} {problem}", advice)


def _shapes_in(graph: Graph) -> list[Shape]:
    return [getattr(leaf, "shape", ()) for leaf in graph.leaves]


def _require_eager() -> None:
    if is_tracing():
        raise UsageError("units cannot be used inside jit or another transform. Edit them between calls.")


def _require_draws(rngs: object, init: object) -> None:
    if not (init is None or callable(init)):
        raise BadTypeError(f"init must be a function of (key, shape, dtype), got {describe(init)}.")
    if not isinstance(rngs, nnx.Rngs):
        raise BadTypeError(f"rngs must be an nnx.Rngs, such as nnx.Rngs(0); got {describe(rngs)}.")


def _chosen(index: UnitIndex, count: int) -> np.ndarray:
    """The positions that `index` names among `count` units, in its order. There may be none."""
    if isinstance(index, slice):
        return np.arange(count)[index]
    if isinstance(index, tuple) and len(index) == 1:  # As from `np.where`.
        index = index[0]
    wrong = f"units are chosen by a list of integers, a Boolean mask or a slice; got {describe(index)}."
    try:
        array = np.atleast_1d(np.asarray(index))
    except ValueError:
        raise BadTypeError(wrong) from None
    if array.ndim == 2 and array.dtype.kind in "iu":  # Rows of `blocks`.
        array = array.ravel()
    if array.ndim != 1 or (array.size and array.dtype.kind not in "biu"):
        raise BadTypeError(wrong)
    if array.dtype == bool:
        if len(array) != count:
            raise BadValueError(f"the mask has {len(array)} entries, but there are {count} units.")
        return np.flatnonzero(array)
    outside = [position for position in array.tolist() if not -count <= position < count]
    if outside:
        raise BadIndexError(f"unit {outside[0]} is out of range for {count} units.")
    positions = array.astype(int) % count
    repeated = np.flatnonzero(np.bincount(positions) > 1)
    if len(repeated):
        raise BadValueError(f"unit {repeated[0]} is chosen more than once.")
    return positions
