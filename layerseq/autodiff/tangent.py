"""`Tangent`: a direction in the parameter space of one model.

A plain pytree of gradients cannot say that the loss did not use a parameter, so momentum and weight decay
would go on moving it. A Tangent has a used flag beside each array. JAX keeps only the arrays when it rebuilds
a pytree, so the flags are then written into the signs of zeros, as `marks.py` explains.
"""

import contextlib
import functools
import operator
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import ArrayLike

from layerseq import paths
from layerseq.arrays import describe
from layerseq.autodiff import arithmetic, marks
from layerseq.autodiff.arithmetic import Entries, KnownUse, Operand, Scalar, stacked, widened
from layerseq.autodiff.matching import STALE, arrays_for, in_order, params_and
from layerseq.autodiff.structure import Parameters, Structure, shape_mismatch
from layerseq.compiler import Layout
from layerseq.errors import BadKeyError, BadTypeError, StructureError, UsageError
from layerseq.upstream.traces import active_trace, is_tracer, is_tracing, resumed

# Whether the loss used a parameter; None where JAX has rebuilt the tangent, and only the values can tell.
Used = KnownUse | None
# What a tangent combines with: a number, another tangent, or a mapping such as `ls.parameters(model)`.
Other = ArrayLike | Mapping[str, ArrayLike]

_SHOWN = 3


class TangentOrigin(NamedTuple):
    """The very Variables that a tangent was taken from. It is known only outside transforms."""

    model: weakref.ref[Any]
    ids: tuple[int, ...]

    @classmethod
    def of(cls, model: nnx.Module, found: Parameters) -> "TangentOrigin | None":
        if is_tracing():
            return None
        return cls(weakref.ref(model), tuple(map(id, found.variables)))

    def mismatch(self, other: "TangentOrigin | None", structure: Structure) -> str | None:
        """A sentence on a parameter that was replaced in between, or None."""
        if other is None or self.model() is None or self.model() is not other.model():
            return None
        for path, ours, theirs in zip(structure.paths, self.ids, other.ids, strict=True):
            if ours != theirs:
                return f"'{path}' is no longer the same parameter."
        return None


@jax.tree_util.register_pytree_with_keys_class
class Tangent(paths.OwnPytree, Mapping[str, jax.Array]):
    """A read-only mapping from path to array, and a pytree, that knows what the loss did not use.

    >>> model = ls.Parallel(nnx.Linear(2, 1, rngs=nnx.Rngs(0)), nnx.Linear(2, 1, rngs=nnx.Rngs(1)))
    >>> tangent = ls.grad(lambda model: model(jnp.ones(2))[0].sum())(model)
    >>> sorted(tangent.unused)
    ['1/bias', '1/kernel']
    >>> (2 * tangent)["0/bias"].tolist()
    [2.0]

    All tangents of one model have one treedef, whose leaves are exactly the arrays. They come from `ls.grad`,
    `ls.vjp`, `ls.zero_tangent` and `Tangent.like`.

    `+`, `-`, `*`, `/`, `**` and `abs` work entry by entry, with a number, another tangent, or a mapping such
    as `ls.parameters(model)`. A sum is unused where all its terms are, a product where either factor is, and
    a quotient where its numerator is. Numbers and mappings count as used. `==` is identity.
    """

    __array_ufunc__ = None  # Makes `np.float32(2) * tangent` reach __rmul__.
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __init__(
        self,
        structure: Structure,
        arrays: Sequence[jax.Array],
        used: Sequence[Used],
        origin: TangentOrigin | None,
    ):
        self._structure = structure
        self._arrays = list(arrays)
        self._flags = list(used)
        self._origin = origin
        self._leaves: list[jax.Array] | None = None  # `_marked()`, once it is known to be concrete
        # JAX may flatten the tangent under another trace, and its tracers must be marked in their own.
        self._trace = None
        if any(map(is_tracer, [*self._arrays, *self._flags])):
            self._trace = active_trace()
        # If the loss used no parameter at all, the ids of the Variables that it closed over.
        self._closed_over: frozenset[int] = frozenset()

    @classmethod
    def like(cls, model: nnx.Module, arrays: Mapping[str, ArrayLike]) -> "Tangent":
        """A tangent of the model with these arrays, which all count as used.

        >>> model = nnx.Linear(2, 1, rngs=nnx.Rngs(0))
        >>> ls.Tangent.like(model, {"bias": [3.0], "kernel": [[0.0], [4.0]]}).norm().item()
        5.0

        Args:
            model: Any NNX module.
            arrays: A mapping with the keys and shapes of `ls.parameters(model)`, or `nnx.grad`'s result.

        Raises:
            StructureError: If the paths or shapes are not the model's.
        """
        found = params_and(set(arrays) if isinstance(arrays, Mapping) else (), model)
        given = arrays_for(arrays, model, found)
        typed = [array.astype(kind.dtype) for array, kind in zip(given, found.types(), strict=True)]
        return cls(found.structure, typed, [True] * len(typed), TangentOrigin.of(model, found))

    @property
    def _used(self) -> list[KnownUse]:
        """The flags, read from the values where JAX has rebuilt the tangent."""
        known = [flag for flag in self._flags if flag is not None]
        if len(known) == len(self._flags):
            return known
        layout = Layout.of(self._arrays)
        packs = layout.pack(self._arrays)
        flags = []
        with _where_they_are(self._arrays):
            for group, pack in zip(layout.groups, packs, strict=True):
                if len(group) == 1:
                    flags.append(marks.is_used(pack))
                else:
                    flags.append(marks.rows_are_used(pack))
            return layout.unpack(flags)

    def __getitem__(self, path: str) -> jax.Array:
        if path not in self._structure.index:
            raise BadKeyError(
                f"the tangent has no path {path!r}. Its paths begin {self._structure.paths[:4]}."
            )
        return self._arrays[self._structure.index[path]]

    def __iter__(self) -> Iterator[str]:
        return iter(self._structure.paths)

    def __len__(self) -> int:
        return len(self._arrays)

    @property
    def unused(self) -> frozenset[str]:
        """The paths that the loss did not depend on. A gradient that merely equals zero is used."""
        if any(map(is_tracer, self._used)):
            raise UsageError(
                "what is unused is known only at run time, under a traced Switch or once JAX has rebuilt a "
                "tangent. Return the tangent from the jitted function, and read `unused` outside."
            )
        flags = jax.device_get(self._used)
        return frozenset(path for path, used in zip(self, flags, strict=True) if not np.any(used))

    def dot(self, other: Mapping[str, ArrayLike]) -> jax.Array:
        """The real inner product with another tangent of the same model.

        Args:
            other: The second tangent, or a mapping such as `ls.parameters(model)`.

        Raises:
            StructureError: If it has other paths or shapes.
        """
        others, layout = self._arrays_of(other), Layout.of(self._arrays)
        pairs = zip(layout.pack(self._arrays), layout.pack(others), strict=True)
        terms = [jnp.sum(jnp.real(jnp.conj(widened(a)) * widened(b))) for a, b in pairs]
        if not terms:
            return jnp.zeros(())
        return functools.reduce(operator.add, terms)

    def norm(self) -> jax.Array:
        """The Euclidean norm over all parameters."""
        return jnp.sqrt(self.dot(self))

    def map(self, function: Callable[..., ArrayLike], *others: Mapping[str, ArrayLike]) -> "Tangent":
        """The tangent with `function` of each parameter's array, and of that parameter's in any `others`.

        >>> model = nnx.Linear(1, 2, use_bias=False, rngs=nnx.Rngs(0))
        >>> tangent = ls.Tangent.like(model, {"kernel": [[4, 9]]})
        >>> tangent.map(jnp.sqrt)["kernel"].tolist()
        [[2.0, 3.0]]

        What is unused in all the tangents stays unused, if the function gives zeros there.

        Args:
            function: It must keep the shape. It may widen the floats, as from 16 bits to 32.
            *others: Tangents of the same model, or mappings such as `ls.parameters(model)`.
        """
        if not callable(function):
            raise BadTypeError(f"map takes a function of arrays, such as jnp.sqrt; got {describe(function)}.")
        operands = [self._entries, *map(self._entries_of, others)]
        pairs = zip((self, *others), operands, strict=True)
        tangents = [entries for other, entries in pairs if isinstance(other, Tangent)]
        return self._with(arithmetic.mapped(function, self._structure.paths, operands, tangents), *others)

    def __add__(self, other: Other) -> "Tangent":
        if type(other) is int and other == 0:  # The start value of builtin sum.
            return self
        return self._with(arithmetic.summed(operator.add, self._entries, self._operand(other)), other)

    __radd__ = __add__

    def __sub__(self, other: Other) -> "Tangent":
        return self._with(arithmetic.summed(operator.sub, self._entries, self._operand(other)), other)

    def __rsub__(self, other: Other) -> "Tangent":
        return -self + other

    def __mul__(self, other: Other) -> "Tangent":
        return self._with(arithmetic.product(self._entries, self._operand(other)), other)

    __rmul__ = __mul__

    def __truediv__(self, other: Other) -> "Tangent":
        return self._with(arithmetic.quotient(self._entries, self._operand(other)), other)

    def __rtruediv__(self, other: Other) -> "Tangent":
        return self._with(arithmetic.quotient(self._operand(other), self._entries))

    def __pow__(self, exponent: ArrayLike) -> "Tangent":
        operand = self._operand(exponent)
        if isinstance(operand, Entries):
            raise BadTypeError("the exponent of a Tangent is one number. Write t.map(jnp.power, u).")
        return self._with(arithmetic.power(self._entries, operand))

    def __neg__(self) -> "Tangent":
        return Tangent(self._structure, Layout.map(operator.neg, self._arrays), self._flags, self._origin)

    def __abs__(self) -> "Tangent":
        return self._with(arithmetic.keeping_zeros(jnp.abs, self._entries))

    def __repr__(self) -> str:
        counts = f"{len(self)} parameters"
        if all(isinstance(array, jax.Array) and not is_tracer(array) for array in self._arrays):
            counts += f", {len(self.unused)} unused"
        shown = [f"'{path}': {describe(a)}" for path, a in zip(self, self._arrays[:_SHOWN], strict=False)]
        if len(self) > _SHOWN:
            shown.append("...")
        return f"Tangent({counts}: {{{', '.join(shown)}}})"

    def _require_match(
        self, structure: Structure, arrays: list[jax.Array], origin: TangentOrigin | None, theirs: str
    ) -> None:
        found = self._structure.mismatch(structure, "the tangent", theirs)
        if not found:
            found = shape_mismatch(structure.paths, self._arrays, arrays, "the tangent", theirs)
        if not found and self._origin is not None:
            found = self._origin.mismatch(origin, structure)
        if found:
            raise StructureError(found + STALE)

    @property
    def _entries(self) -> Entries:
        return Entries(self._arrays, self._used)

    def _entries_of(self, other: object) -> Entries:
        arrays = self._arrays_of(other)
        return Entries(arrays, other._used if isinstance(other, Tangent) else [True] * len(arrays))

    def _arrays_of(self, other: object) -> list[jax.Array]:
        if isinstance(other, Tangent):
            self._require_match(other._structure, other._arrays, other._origin, "the other tangent")
            return other._arrays
        if not isinstance(other, Mapping) or isinstance(other, nnx.State):
            raise BadTypeError(
                "a Tangent combines with a number, a Tangent, or a mapping such as ls.parameters(model); got "
                f"{describe(other)}. ls.Tangent.like converts the result of nnx.grad."
            )
        return in_order(other, self._structure.paths, self._arrays, "the mapping", "the tangent")

    def _operand(self, other: object) -> Operand:
        if isinstance(other, Scalar) and not np.ndim(other):
            return other
        return self._entries_of(other)

    def _with(self, entries: Entries, *others: object) -> "Tangent":
        """The result of an operation on this and the others."""
        origins = [each._origin for each in (self, *others) if isinstance(each, Tangent)]
        return Tangent(self._structure, *entries, next(filter(None, origins), None))

    def under(self, path: str) -> "Tangent":
        """The tangent of one submodule, with paths that start there.

        >>> model = ls.Sequential({"body": nnx.Linear(2, 2, rngs=nnx.Rngs(0))})
        >>> list(ls.zero_tangent(model).under("body"))
        ['bias', 'kernel']

        Args:
            path: The submodule's path. A tied parameter is only under its first.

        Raises:
            BadKeyError: If no parameter lies under `path`.
        """
        prefix = f"{path}/" if path != "" else ""
        picked = [number for number, name in enumerate(self) if name.startswith(prefix)]
        serials = {}
        for name, numbers in self._structure.serials.items():
            if f"{name}/".startswith(prefix):  # The submodule may itself be a container.
                serials[name[len(prefix) :]] = numbers
        if not picked and not serials:
            places = {name.rsplit("/", cut)[0] for name in self for cut in range(1, name.count("/") + 1)}
            raise BadKeyError(
                f"the tangent has no parameter under '{path}'.{paths.suggestion(str(path), places)}"
            )
        names = [self._structure.paths[number].removeprefix(prefix) for number in picked]
        arrays = [self._arrays[number] for number in picked]
        flags = [self._flags[number] for number in picked]
        return Tangent(Structure(names, serials), arrays, flags, None)

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], Structure]:
        """@private"""
        leaves = self._leaves or self._marked()
        if not any(map(is_tracer, leaves)):
            self._leaves = leaves
        return list(zip(map(jax.tree_util.DictKey, self), leaves, strict=True)), self._structure

    def _marked(self) -> list[jax.Array]:
        """The arrays, with the flags in the signs of their zeros."""
        if all(flag is None for flag in self._flags):
            return self._arrays
        layout = Layout.of(self._arrays)
        with resumed(self._trace), _where_they_are([*self._arrays, *self._flags]):
            flags = layout.pack(self._flags, stacked)
            packs = layout.pack(self._arrays)
            marked = []
            for group, pack, used in zip(layout.groups, packs, flags, strict=True):
                if len(group) == 1:
                    marked.append(marks.marked(pack, used))
                else:
                    marked.append(marks.marked_rows(pack, used))
            return layout.unpack(marked)

    @classmethod
    def tree_unflatten(cls, structure: Structure, children: Sequence[jax.Array]) -> "Tangent":
        """@private"""
        return cls(structure, children, [None] * len(children), None)

    def _open(self) -> paths.Opened:
        """Through layerseq's own transforms the flags stay exact."""
        structure = self._structure
        count = len(self._flags)
        # A flag that is an array travels as a child, after the arrays. `...` holds its place.
        static = tuple(flag if isinstance(flag, bool | None) else ... for flag in self._flags)
        traced = [flag for flag in self._flags if not isinstance(flag, bool | None)]

        def build(children: list[jax.Array]) -> Tangent:
            supply = iter(children[count:])
            flags = [next(supply) if flag is ... else flag for flag in static]
            return Tangent(structure, children[:count], flags, None)

        return paths.Opened([*self._arrays, *traced], (structure, static), build)

    def __reduce__(self) -> tuple[Any, ...]:
        return Tangent, (self._structure, self._arrays, self._flags, None)


def _where_they_are(values: Sequence[object]) -> contextlib.AbstractContextManager[None]:
    """Keeps operations on concrete arrays out of any trace that happens to be active."""
    if any(map(is_tracer, values)):
        return contextlib.nullcontext()
    return jax.ensure_compile_time_eval()
