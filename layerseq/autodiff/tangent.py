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
from layerseq.arrays import Array, describe
from layerseq.autodiff import marks
from layerseq.autodiff.structure import Parameters, Structure, shape_mismatch
from layerseq.compiler import Layout, stack
from layerseq.errors import BadKeyError, BadTypeError, StructureError, UsageError
from layerseq.upstream.traces import active_trace, is_tracer, is_tracing, resumed

# Whether the loss used a parameter: a bool, or a Boolean array where a Switch decides at run time.
KnownUse = bool | Array
# The same, or None where JAX has rebuilt the tangent, and only the values can tell.
Used = KnownUse | None

STALE = " It was taken from another model, or before the model was edited: take a new gradient."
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
    `ls.vjp` and `ls.zero_tangent`. They have `+`, `-`, `*` and `/` by a scalar, builtin `sum`, `dot` and
    `norm`. `==` is identity.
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

    def dot(self, other: "Tangent") -> jax.Array:
        """The real inner product with another tangent of the same model.

        Args:
            other: The second tangent.

        Raises:
            StructureError: If it has other paths or shapes.
        """
        self._require_like(other)
        layout = Layout.of(self._arrays)
        pairs = zip(layout.pack(self._arrays), layout.pack(other._arrays), strict=True)
        terms = [jnp.sum(jnp.real(jnp.conj(_widen(a)) * _widen(b))) for a, b in pairs]
        if not terms:
            return jnp.zeros(())
        return functools.reduce(operator.add, terms)

    def norm(self) -> jax.Array:
        """The Euclidean norm over all parameters."""
        return jnp.sqrt(self.dot(self))

    def __add__(self, other: Any) -> "Tangent":
        if type(other) is int and other == 0:  # The start value of builtin sum.
            return self
        return self._combine(operator.add, other)

    def __radd__(self, other: Any) -> "Tangent":
        return self + other

    def __sub__(self, other: "Tangent") -> "Tangent":
        return self._combine(operator.sub, other)

    def __neg__(self) -> "Tangent":
        return Tangent(self._structure, Layout.map(operator.neg, self._arrays), self._flags, self._origin)

    def __mul__(self, scalar: ArrayLike) -> "Tangent":
        return self._scale(operator.mul, scalar)

    __rmul__ = __mul__

    def __truediv__(self, scalar: ArrayLike) -> "Tangent":
        return self._scale(operator.truediv, scalar)

    def __repr__(self) -> str:
        counts = f"{len(self)} parameters"
        if all(isinstance(array, jax.Array) and not is_tracer(array) for array in self._arrays):
            counts += f", {len(self.unused)} unused"
        shown = [f"'{path}': {describe(a)}" for path, a in zip(self, self._arrays[:_SHOWN], strict=False)]
        if len(self) > _SHOWN:
            shown.append("...")
        return f"Tangent({counts}: {{{', '.join(shown)}}})"

    def _require_like(self, other: Any) -> None:
        if not isinstance(other, Tangent):
            raise BadTypeError(f"a Tangent combines only with a Tangent, got {describe(other)}.")
        self._require_match(other._structure, other._arrays, other._origin, "the other tangent")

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

    def _combine(self, operation: Callable[[jax.Array, jax.Array], jax.Array], other: "Tangent") -> "Tangent":
        self._require_like(other)
        used = [_either(a, b) for a, b in zip(self._used, other._used, strict=True)]
        arrays = Layout.map(operation, self._arrays, other._arrays)
        return Tangent(self._structure, arrays, used, self._origin or other._origin)

    def _scale(self, operation: Callable[[jax.Array, ArrayLike], jax.Array], scalar: ArrayLike) -> "Tangent":
        is_numeric = isinstance(scalar, int | float | complex | np.generic | np.ndarray | jax.Array)
        if not is_numeric or np.ndim(scalar):
            raise BadTypeError(f"a Tangent is scaled by a scalar, got {describe(scalar)}. See also dot().")
        if jnp.iscomplexobj(scalar) and not all(map(jnp.iscomplexobj, self._arrays)):
            raise BadTypeError("a complex scalar cannot scale the tangent of real parameters.")
        scaled = Layout.map(lambda array: operation(_widen(array), scalar).astype(array.dtype), self._arrays)
        # The zeros of an unused parameter stay zeros, also when divided by a norm of zero.
        arrays = []
        for used, old, new in zip(self._used, self._arrays, scaled, strict=True):
            if used is True:
                arrays.append(new)
            else:
                arrays.append(jnp.where(used | (old != 0), new, old))
        return Tangent(self._structure, arrays, self._used, self._origin)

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
            flags = layout.pack(self._flags, _stacked)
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


def _stacked(flags: list[Any]) -> Array:
    if all(isinstance(flag, bool) for flag in flags):
        return np.array(flags)
    return stack(flags)


def _either(a: KnownUse, b: KnownUse) -> KnownUse:
    """`a or b`, which stays a bool wherever it is known while tracing."""
    if isinstance(a, bool):
        return a or b
    if isinstance(b, bool):
        return b or a
    return jnp.logical_or(a, b)


def _widen(array: jax.Array) -> jax.Array:
    """Sums and products overflow too soon in half precision."""
    if array.dtype.itemsize < 4:
        return array.astype(jnp.float32)
    return array
