"""What a `forward` does between its layers: arithmetic, indexing, and the use of a tensor of its own."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from layerseq.errors import BadValueError

_OPERATIONS: dict[str, Callable[[Any, Any], jax.Array]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "pow": operator.pow,
    "matmul": operator.matmul,
    "maximum": jnp.maximum,
    "minimum": jnp.minimum,
}


class WithNumber(nnx.Module):
    """An operation, such as "mul", on the input and a number."""

    def __init__(self, operation: str, number: float, is_number_first: bool = False):
        self.operation = operation
        self.number = number
        self.is_number_first = is_number_first

    def __call__(self, x: jax.Array) -> jax.Array:
        if self.is_number_first:
            return _OPERATIONS[self.operation](self.number, jnp.asarray(x))
        return _OPERATIONS[self.operation](jnp.asarray(x), self.number)


class Combine(nnx.Module):
    """A merge that applies an operation, such as "mul", to the branches' outputs from left to right."""

    def __init__(self, operation: str):
        self.operation = operation

    def __call__(self, outputs: Sequence[jax.Array]) -> jax.Array:
        return functools.reduce(_OPERATIONS[self.operation], map(jnp.asarray, outputs))


class Constant(nnx.Module):
    """A branch that gives a parameter or a buffer, whatever its input."""

    def __init__(self, weight: nnx.Variable[jax.Array], is_transposed: bool):
        self.weight = weight
        self.is_transposed = is_transposed  # It is then the kernel of a Linear too.

    def __call__(self, x: object) -> jax.Array:
        return self.weight[...].T if self.is_transposed else self.weight[...]


class Index(nnx.Module):
    """`x[index]`. A file has no slices, so each is a tuple here, and "..." stands for the ellipsis."""

    def __init__(self, index: tuple[Any, ...]):
        self.index = index

    def __call__(self, x: jax.Array) -> jax.Array:
        items = [... if item == "..." else item for item in self.index]
        return x[tuple(slice(*item) if isinstance(item, tuple) else item for item in items)]


class Piece(nnx.Module):
    """One of `count` pieces along an axis, of which only the last may be shorter."""

    def __init__(self, number: int, count: int, axis: int):
        self.number = number
        self.count = count
        self.axis = axis

    def __call__(self, x: jax.Array) -> jax.Array:
        length = x.shape[self.axis]
        size = math.ceil(length / self.count)
        return jax.lax.slice_in_dim(
            x, self.number * size, min((self.number + 1) * size, length), axis=self.axis
        )


class Largest(nnx.Module):
    """The maximum along an axis. Of equal values, the first gets the gradient."""

    def __init__(self, axis: int, keepdims: bool):
        self.axis = axis
        self.keepdims = keepdims

    def __call__(self, x: jax.Array) -> jax.Array:
        largest = jnp.take_along_axis(x, jnp.argmax(x, self.axis, keepdims=True), self.axis)
        return largest if self.keepdims else largest.squeeze(self.axis)


class RequireSizes(nnx.Module):
    """Passes its input on, if some axes have the sizes that the original's `forward` has computed with."""

    def __init__(self, sizes: tuple[int | None, ...]):
        self.sizes = sizes

    def __call__(self, x: jax.Array) -> jax.Array:
        pairs = zip(self.sizes, x.shape, strict=False)
        if x.ndim != len(self.sizes) or any(size not in (None, found) for size, found in pairs):
            raise BadValueError(
                f"this port is for inputs of shape {self.sizes}, since PyTorch's forward computes with those "
                f"sizes; got {x.shape}. Call from_torch with an input of the new shape."
            )
        return x
