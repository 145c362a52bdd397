"""`Chunk`: several like batches, for one compiled call."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import numpy as np

from layerseq.arrays import Array, Leaf, PyTree
from layerseq.compiler.graph import batches
from layerseq.compiler.graph.encoder import Mode
from layerseq.compiler.graph.specs import Spec, decode
from layerseq.errors import BadTypeError
from layerseq.paths import is_node


class Chunk(NamedTuple):
    """`steps` batches, with `room` for more.

    Batch i is `leaf[rows[i]]` of each leaf. Without `rows` it is `leaf[i]`, or `leaf[0]` if there is no
    other.
    """

    spec: Spec
    objects: list[object]  # the things in a batch that are no arrays, and have an identity
    leaves: list[Array]
    rows: np.ndarray | None
    steps: int
    room: int
    first: int  # how many batches came before
    lengths: tuple[int, ...]  # of the arrays and lists in a batch

    @staticmethod
    def encode(batch: PyTree) -> tuple[Spec, list[object], list[Any]]:
        """A batch's spec, objects, and arrays or numbers."""
        encoder = batches.ArgumentEncoder()
        spec = encoder.encode(batch, Mode.TREE)
        if any(map(is_node, encoder.nodes)):
            raise BadTypeError("a batch holds an NNX module or Variable. Make it part of the model instead.")
        return spec, encoder.nodes, encoder.leaves

    @staticmethod
    def fields_of(value: object) -> dict[str, object] | None:
        """The attributes of a plain object that `encode` takes apart, as a dataclass of arrays; else None."""
        return batches.fields_of(value) if batches.is_batch(value) else None

    def batch_with(self, arrays: Iterable[Leaf]) -> PyTree:
        """A batch of this form that has these arrays."""
        return decode(self.spec, iter(arrays), self.objects)

    def abstract_batch(self) -> PyTree:
        """One batch, with shapes and dtypes in place of its arrays."""
        return self.batch_with(self.types())

    def types(self) -> list[jax.ShapeDtypeStruct]:
        """The shape and dtype of each array in a batch."""
        examples = () if self.rows is None else self.rows.shape[1:]
        return [jax.ShapeDtypeStruct((*examples, *leaf.shape[1:]), leaf.dtype) for leaf in self.leaves]

    def arrays_of(self, number: int) -> list[Array]:
        """The arrays of one batch."""
        if self.rows is not None:
            return [leaf[self.rows[number]] for leaf in self.leaves]
        return [leaf[min(number, len(leaf) - 1)] for leaf in self.leaves]
