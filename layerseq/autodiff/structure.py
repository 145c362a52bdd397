"""A model's parameters by path, and the structure that tangents and optimizers are checked against.

A model can be edited after its gradient was taken, and the new layer may have the old one's path and shapes.
So the structure also has the serial number that a container gives to each layer that is put in.
"""

from collections.abc import Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import ArrayLike

from layerseq import paths
from layerseq.arrays import Placeholder, is_array_type, is_inexact, type_of
from layerseq.errors import BadTypeError, StructureError
from layerseq.paths import Immutable
from layerseq.upstream import statistics
from layerseq.upstream.flax import mutable_array_error
from layerseq.upstream.jaxprs import ArrayType
from layerseq.upstream.packages import package_of

FROZEN = statistics.FROZEN
# Any NNX filter: a class of Variable, a tag, a function of path and Variable, or a combination.
Filter = nnx.filterlib.Filter


class Structure(Immutable):
    """The parameter paths of a model, and the serial numbers of each container's positions."""

    def __init__(self, names: Sequence[str], serials: dict[str, tuple[int, ...]]):
        self.paths = tuple(names)
        self.serials = serials
        self.index = {path: number for number, path in enumerate(self.paths)}
        self._hash = hash(self.paths)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Structure) and (self.paths, self.serials) == (other.paths, other.serials)

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        return Structure, (self.paths, self.serials)  # The hash of a string differs from process to process.

    def __repr__(self) -> str:
        return f"Structure({len(self.paths)} parameters)"

    def mismatch(self, other: "Structure", ours: str, theirs: str) -> str | None:
        """A sentence on how the two differ, calling them `ours` and `theirs`, or None."""
        common = [(path, s, other.serials[path]) for path, s in self.serials.items() if path in other.serials]
        for path, a, b in common:
            if len(a) != len(b):
                return f"{ours} has {len(a)} layers {_under(path)}, but {theirs} has {len(b)}."
        found = path_mismatch(self.paths, other.paths, ours, theirs)
        if found:
            return found
        for path, a, b in common:
            if a != b:
                position = next(i for i in range(len(a)) if a[i] != b[i])
                return f"{ours} and {theirs} have different layers at position {position} {_under(path)}."
        if self.paths != other.paths:
            return f"{ours} and {theirs} list their parameters in another order."
        return None


def _under(path: str) -> str:
    return f"under '{path}'" if path else "at the top level"


def path_mismatch(a: Sequence[str], b: Sequence[str], ours: str, theirs: str) -> str | None:
    """A sentence that names a path which only one side has, or None."""
    for one, other, has, lacks in ((a, set(b), ours, theirs), (b, set(a), theirs, ours)):
        for path in one:
            if path not in other:
                return (
                    f"{has} has '{path}', but {lacks} does not ({len(one)} parameters against {len(other)})."
                )
    return None


def shape_mismatch(
    names: Sequence[str], a: Sequence[jax.Array], b: Sequence[jax.Array], ours: str, theirs: str
) -> str | None:
    """A sentence that names a path whose arrays differ in shape, or None."""
    for path, x, y in zip(names, a, b, strict=True):
        if np.shape(x) != np.shape(y):
            return f"'{path}' has shape {np.shape(x)} in {ours}, but {np.shape(y)} in {theirs}."
    return None


def require_module(model: object) -> None:
    """Raises unless `model` is an NNX module."""
    if not isinstance(model, nnx.Pytree):
        raise BadTypeError(f"the model must be an NNX module, got {type(model).__name__}.")


def is_frozen(variable: nnx.Variable[jax.Array]) -> bool:
    """Whether `ls.freeze` has marked this Variable."""
    return variable.get_metadata(FROZEN, False) is True


class Parameters:
    """The floating and complex Variables of a model that match a filter, in layer order."""

    def __init__(self, model: nnx.Pytree, wrt: Filter):
        require_module(model)
        matches = nnx.filterlib.to_predicate(wrt)
        found: dict[str, Any] = {}
        serials = {}
        for parts, node in paths.walk(model, _refuse_foreign):
            if isinstance(node, paths.Container):
                serials[paths.join(parts)] = node._serials
            elif isinstance(node, nnx.Variable) and matches(parts, node):
                path = paths.join(parts)
                if not _is_parameter(path, node.get_raw_value()):
                    continue
                first = found.setdefault(path, node)
                if first is not node:
                    raise StructureError(f"two parameters have the path '{path}'. Rename a layer or a key.")
        self.structure = Structure(list(found), serials)
        self.variables = list(found.values())

    @classmethod
    def known(cls, structure: Structure, variables: Sequence[nnx.Variable[jax.Array]]) -> "Parameters":
        """These Variables, under the paths of `structure`."""
        found = object.__new__(cls)
        found.structure, found.variables = structure, list(variables)
        return found

    def values(self) -> list[jax.Array]:
        """The present value of each, as a JAX array."""
        return [_as_array(variable.get_raw_value()) for variable in self.variables]

    def types(self) -> list[ArrayType]:
        """The type of each. Unlike `values`, it works while `fit` or `ls.hold` has the arrays."""
        return [type_of(variable.get_raw_value()) for variable in self.variables]

    def frozen(self) -> list[bool]:
        """Whether each is frozen."""
        return [is_frozen(variable) for variable in self.variables]


def _as_array(value: ArrayLike | jax.ShapeDtypeStruct) -> jax.Array:
    if isinstance(value, jax.Array):
        return value
    if isinstance(value, jax.ShapeDtypeStruct):  # In an abstract model it passes for the array.
        return cast(jax.Array, value)
    return jnp.asarray(value)


def _refuse_foreign(parts: paths.Parts, value: object) -> None:
    """Raises for weights that look trainable, and would never be trained."""
    if isinstance(value, nnx.Variable):
        raise BadTypeError(f"'{paths.join(parts)}': {mutable_array_error(value)}")
    is_equinox = callable(value) and any(package_of(c.__module__) == "equinox" for c in type(value).__mro__)
    if is_equinox and any(hasattr(leaf, "shape") and is_inexact(leaf) for leaf in jax.tree.leaves(value)):
        raise BadTypeError(
            f"the layer '{paths.join(parts)}' ({type(value).__name__}) is an Equinox module, whose arrays "
            "are no NNX parameters and would never train. Write it in NNX, or keep it constant: "
            "lambda x: layer(x)."
        )


def _is_parameter(path: str, value: object) -> bool:
    if isinstance(value, Placeholder):
        return jnp.issubdtype(value.type.dtype, jnp.inexact)
    if is_array_type(type(value)):
        return jnp.issubdtype(getattr(value, "dtype", type(value)), jnp.inexact)
    if any(is_array_type(type(leaf)) and _is_parameter(path, leaf) for leaf in jax.tree.leaves(value)):
        raise BadTypeError(
            f"the parameter '{path}' holds a {type(value).__name__}, not one array. "
            "Convert it with jnp.asarray, or give each array its own nnx.Param."
        )
    return False
