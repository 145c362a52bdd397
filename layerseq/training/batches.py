"""Turns the user's data into chunks: several like batches, stacked, for one call."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from layerseq.arrays import describe, is_key
from layerseq.errors import BadTypeError, BadValueError
from layerseq.graph.encoder import Encoder, Mode
from layerseq.graph.specs import Spec, decode
from layerseq.paths import is_node

MOST_STEPS = 128
_MOST_BYTES = 1 << 20


class Chunk(NamedTuple):
    """`steps` batches. Each leaf's leading axis may have room to spare, or be 1 to repeat one batch."""

    spec: Spec
    leaves: list[Any]
    steps: int
    examples: int  # in each batch
    objects: list[Any]
    rows: Any = None
    first: int = 0
    room: int = MOST_STEPS

    def form(self) -> Any:
        """One batch, with abstract arrays."""
        shapes = [jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype) for leaf in self.leaves]
        return decode(self.spec, iter(shapes), self.objects)

    def batch(self, number: int) -> list[Any]:
        return [leaf[min(number, len(leaf) - 1)] for leaf in self.leaves]


def _as_array(value: Any, name: str) -> Any:
    """`value` as JAX will see it, if it is an array of NumPy, JAX, PyTorch or pandas; else as it is."""
    if isinstance(value, jax.Array) or not hasattr(value, "__array__"):
        return value
    array = np.asarray(value)
    if array.dtype.kind in "OSUMm":
        raise BadTypeError(
            f"{name} has an array of dtype {array.dtype}. JAX takes numbers and Booleans only."
        )
    return array


def _narrowed(array: Any, name: str) -> Any:
    if not isinstance(array, np.ndarray):
        return array
    dtype = jax.dtypes.canonicalize_dtype(array.dtype.newbyteorder("="))
    with np.errstate(over="ignore"):  # An infinite input shows as a divergence.
        narrow = array.astype(dtype, copy=False)
    if dtype != array.dtype and dtype.kind in "iu" and not np.array_equal(narrow, array):
        raise BadValueError(
            f"{name} has integers that do not fit in {dtype}. Rescale them, or set jax_enable_x64."
        )
    return narrow


def _encode(batch: Any) -> tuple[Spec, list[Any], list[Any]]:
    encoder = Encoder()
    spec = encoder.encode(batch, Mode.TREE)
    if any(map(is_node, encoder.nodes)):
        raise BadTypeError("a batch holds an NNX module or Variable. Make it part of the model instead.")
    return spec, encoder.leaves, encoder.nodes


def _map(function: Any, tree: Any, lists_are_arrays: bool) -> Any:
    """Like `jax.tree.map`, but dicts keep their order."""
    if isinstance(tree, Mapping):
        return {key: _map(function, item, lists_are_arrays) for key, item in tree.items()}

    def is_leaf(node: Any) -> bool:
        return isinstance(node, Mapping) or (lists_are_arrays and isinstance(node, list))

    def visit(node: Any) -> Any:
        return _map(function, node, lists_are_arrays) if isinstance(node, Mapping) else function(node)

    return jax.tree.map(visit, tree, is_leaf=is_leaf)


class Arrays:
    """A tuple of arrays, cut along the first axis."""

    def __init__(self, name: str, data: tuple[Any, ...], batch_size: int | None, seed: int | None):
        def convert(value: Any) -> Any:
            try:
                array = _as_array(np.asarray(value) if isinstance(value, list | range) else value, name)
            except ValueError as error:
                raise BadValueError(f"{name} has a list that is no rectangular array: {error}") from None
            if not np.ndim(array):
                raise BadValueError(
                    f"{name} has {describe(value)}, with no axis of examples to cut batches from."
                )
            # Batches are gathered on the host, so that compiled code does not depend on the data's length.
            array = array if is_key(array) else np.asarray(array)
            return _narrowed(array, name) if jnp.issubdtype(array.dtype, jnp.integer) else array

        self._name = name
        self._spec, self._leaves, self._objects = _encode(_map(convert, data, lists_are_arrays=True))
        lengths = [len(leaf) for leaf in self._leaves]
        if len(set(lengths)) > 1:
            raise BadValueError(
                f"the arrays in {name} have unequal lengths {lengths}; each needs one row per example."
            )
        if not any(lengths):
            raise BadValueError(f"{name} is empty: it has no examples.")
        self.size = lengths[0]
        self._batch = min(batch_size or self.size, self.size)
        self._seed = seed
        self.steps: int | None = -(-self.size // self._batch)
        row_bytes = sum(leaf.dtype.itemsize * (leaf.size // self.size) for leaf in self._leaves)
        self._room = max(1, min(MOST_STEPS, _MOST_BYTES // max(1, row_bytes * self._batch)))

    def chunks(self, epochs: range) -> Iterator[Chunk]:
        """The batches of these epochs, in order. A short last batch keeps its own size."""
        if self._batch == self.size:
            whole = [_narrowed(leaf[None], self._name) for leaf in self._leaves]
            for start in range(0, len(epochs), MOST_STEPS):
                yield Chunk(self._spec, whole, min(MOST_STEPS, len(epochs) - start), self.size, self._objects)
            return
        full = self.size // self._batch * self._batch
        waiting = np.zeros((0, self._batch), np.intp)
        for epoch in epochs:
            order = np.arange(self.size)
            if self._seed is not None:
                order = np.random.default_rng([self._seed, epoch]).permutation(self.size)
            waiting = np.concatenate([waiting, order[:full].reshape(-1, self._batch)])
            must_flush = full < self.size or epoch == epochs[-1]
            while len(waiting) >= (1 if must_flush else self._room):
                yield self._gather(waiting[: self._room], self._room)
                waiting = waiting[self._room :]
            if full < self.size:
                yield self._gather(order[None, full:], 1)

    def _gather(self, rows: np.ndarray, room: int) -> Chunk:
        leaves = []
        for leaf in self._leaves:
            if isinstance(leaf, np.ndarray):
                taken = _narrowed(leaf[rows], self._name)
                leaves.append(taken if len(rows) == room else np.empty((room, *taken.shape[1:]), taken.dtype))
                leaves[-1][: len(rows)] = taken
            else:
                leaves.append(leaf[np.resize(rows, (room, rows.shape[1]))])
        return Chunk(self._spec, leaves, len(rows), rows.shape[1], self._objects)


class Batches:
    """Any other iterable of batches. It is never read ahead."""

    size = None

    def __init__(self, name: str, data: Iterable[Any]):
        self._name, self._data = name, data
        try:
            self.steps: int | None = len(data)  # type: ignore[arg-type]
        except TypeError:
            self.steps = None
        if self.steps == 0:
            raise BadValueError(f"{name} is empty: it has no batches.")

    def chunks(self, epochs: range) -> Iterator[Chunk]:
        """One chunk for each batch."""
        for epoch in epochs:
            empty = True
            for batch in self._data:
                empty = False
                yield self._chunk(batch)
            if empty:
                hint = " It may hand out a generator that is spent; make a new one in __iter__." * (epoch > 0)
                raise BadValueError(f"{self._name} is empty: it gave no batches in epoch {epoch + 1}.{hint}")

    def _chunk(self, batch: Any) -> Chunk:
        if not isinstance(batch, tuple | list | Mapping):
            raise BadTypeError(
                f"{self._name} gave {describe(batch)} as a batch, not a tuple. "
                "Pass arrays in a tuple, data=(x, y), or yield tuples such as (x,)."
            )
        arguments = (batch,) if isinstance(batch, Mapping) else tuple(batch)
        spec, leaves, objects = _encode(
            _map(lambda value: _as_array(value, self._name), arguments, lists_are_arrays=False)
        )
        examples = next((len(leaf) for leaf in leaves if np.ndim(leaf)), 1)
        if all(np.shape(leaf)[:1] == (0,) for leaf in leaves if np.ndim(leaf)) and not examples:
            raise BadValueError(f"{self._name} gave an empty batch: {describe(arguments)}.")
        arrays = [
            leaf if isinstance(leaf, jax.Array) else _narrowed(np.asarray(leaf), self._name)
            for leaf in leaves
        ]
        return Chunk(spec, [array[None] for array in arrays], 1, max(examples, 1), objects)


Source = Arrays | Batches


def source(name: str, data: Any, batch_size: int | None, seed: int | None, epochs: int) -> Source:
    """The source for `data`, shuffled by `seed` if it is made of arrays."""
    if isinstance(data, tuple):
        return Arrays(name, data, batch_size, seed)
    if hasattr(data, "__array__") or isinstance(data, Mapping | str) or not isinstance(data, Iterable):
        raise BadTypeError(
            f"{name} must be a tuple of arrays, such as (x, y) or (x,), or an iterable of batches; "
            f"got {describe(data)}."
        )
    if isinstance(data, Iterator) and epochs > 1:
        raise BadValueError(
            f"{name} is a generator or iterator, which would be spent in epoch 2. "
            "Pass a list, a DataLoader or another object that can be iterated again, or use epochs=1."
        )
    return Batches(name, data)
