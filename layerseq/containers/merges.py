"""Merges: functions of the tuple of branch outputs."""

import dataclasses
import functools
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from layerseq.arrays import PyTree, describe
from layerseq.containers.alarms import checked
from layerseq.errors import BadTypeError, BadValueError


def _require_outputs(merge: str, outputs: PyTree) -> None:
    if not isinstance(outputs, tuple | list):
        raise BadTypeError(f"{merge} takes the tuple of branch outputs, got {describe(outputs)}.")
    if not outputs:
        raise BadValueError(f"{merge} needs at least one branch.")


def add(outputs: Sequence[PyTree]) -> PyTree:
    """The sum of the branch outputs, leaf by leaf.

    >>> ls.add((1, 2, 3))
    6

    Args:
        outputs: Pytrees of one structure.
    """
    _require_outputs("add", outputs)
    return jax.tree.map(lambda *terms: functools.reduce(operator.add, terms), *outputs)


def first(outputs: Sequence[PyTree]) -> PyTree:
    """The first output, which leaves the other branches unused. `testing.sequentials` uses this merge."""
    return outputs[0]


@dataclasses.dataclass(frozen=True)
class concat:
    """A merge that concatenates along `axis` and broadcasts the other axes.

    >>> ls.concat()((jnp.ones((5, 2)), jnp.ones(3))).shape
    (5, 5)

    Shapes align from the right, as in NumPy, and `axis` counts in the largest rank.

    Args:
        axis: The axis to join along.
    """

    axis: int = -1

    def __post_init__(self) -> None:
        if not isinstance(self.axis, int | np.integer):
            raise BadTypeError("concat takes an axis and returns the merge. Write merge=ls.concat().")

    def __call__(self, outputs: Sequence[PyTree]) -> jax.Array:
        _require_outputs("concat", outputs)
        arrays = [jnp.asarray(output) for output in outputs]
        rank = max(1, *(array.ndim for array in arrays))
        if not -rank <= self.axis < rank:
            raise BadValueError(f"concat has axis {self.axis}, but got {describe(outputs)}.")
        axis = self.axis % rank
        shapes = [(1,) * (rank - array.ndim) + array.shape for array in arrays]
        try:
            # NumPy's own refuses the symbolic size of an exported batch.
            rest = jnp.broadcast_shapes(*(shape[:axis] + shape[axis + 1 :] for shape in shapes))
        except ValueError:
            raise BadValueError(
                f"concat cannot broadcast {describe(outputs)} outside axis {self.axis}."
            ) from None
        targets = [(*rest[:axis], shape[axis], *rest[axis:]) for shape in shapes]
        return jnp.concatenate(list(map(jnp.broadcast_to, arrays, targets)), axis)


@dataclasses.dataclass(frozen=True)
class agree:
    """A merge that returns the value that all branches share, ignoring None.

    >>> ls.agree()((None, jnp.ones(2), jnp.ones(2))).tolist()
    [1.0, 1.0]

    Shapes are checked while tracing, and values on every call: floats within `atol`, with NaN equal
    to NaN, and everything else exactly. The gradient goes to the first branch that gave a value.

    Args:
        atol: The largest difference between floats that still agree.

    Raises:
        LayerseqError: From a call, if the branches differ. Compiled code raises JAX's runtime error instead.
    """

    atol: float = 1e-6

    def __post_init__(self) -> None:
        if not isinstance(self.atol, int | float | np.number):
            raise BadTypeError("agree takes a tolerance and returns the merge. Write merge=ls.agree().")
        if not self.atol >= 0:
            raise BadValueError(f"atol must be at least 0, got {self.atol}.")

    def __call__(self, outputs: Sequence[PyTree]) -> PyTree:
        _require_outputs("agree", outputs)
        given = [(index, output) for index, output in enumerate(outputs) if output is not None]
        if not given:
            return None
        first_index, value = given[0]
        result = value
        for index, other in given[1:]:
            which = f"agree: branches {first_index} and {index} gave"
            if _form(value) != _form(other):
                raise BadValueError(
                    f"{which} {describe(value)} and {describe(other)}, which cannot be equal."
                )
            pairs = zip(jax.tree.leaves(value), jax.tree.leaves(other), strict=True)
            unequal = sum(self._count_unequal(a, b) for a, b in pairs)
            message = f"{which} different values, in {{}} places (atol={self.atol})."
            result = checked(result, unequal > 0, BadValueError, message, unequal)
        return result

    def _count_unequal(self, a: Any, b: Any) -> Any:
        if isinstance(a, str) or isinstance(b, str):
            return int(a != b)
        # Values that JAX does not hold are compared in NumPy, at their full precision.
        xp: Any = jnp if isinstance(a, jax.Array) or isinstance(b, jax.Array) else np
        a, b = (jax.lax.stop_gradient(v) if isinstance(v, jax.Array) else v for v in (a, b))
        equal = a == b
        if any(jnp.issubdtype(xp.asarray(v).dtype, jnp.inexact) for v in (a, b)):
            with np.errstate(invalid="ignore"):
                equal = equal | (xp.abs(a - b) <= self.atol) | (xp.isnan(a) & xp.isnan(b))
        return xp.sum(xp.logical_not(equal))


def _form(value: PyTree) -> object:
    """What two values must share before their numbers can be compared."""
    leaves, structure = jax.tree.flatten(value)
    return structure, [np.shape(leaf) for leaf in leaves]
