"""Takes an Optax state apart by the parameter that each leaf belongs to.

A slot is a place in the Optax state, such as `0/mu`. A piece is what one parameter has in one slot.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.tree_util import KeyPath, PyTreeDef

from layerseq import paths
from layerseq.arrays import PyTree
from layerseq.errors import BadValueError
from layerseq.paths import Immutable
from layerseq.upstream.jaxprs import ArrayType
from layerseq.upstream.optax import is_own_counter

# A piece of state: its slot, and the path of its parameter or None if it is global.
PieceKey = tuple[str, str | None]
# A model that `nnx.eval_shape` made has only the types of its parameters, and so has its state.
ArrayOrStruct = jax.Array | jax.ShapeDtypeStruct
Pieces = dict[PieceKey, ArrayOrStruct]


class StateLeaf(NamedTuple):
    """One leaf of the state as Optax sees it."""

    slot: str
    owner: str | None
    # For a step count: the parameters that each keep a count of their own.
    counted: tuple[str, ...] = ()
    # Whether it is a global number that lies beside per-parameter state, and so describes that state.
    beside: bool = False
    # Whether it is an integer of a transformation that is not Optax's, and nobody has said what it counts.
    undeclared: bool = False

    @property
    def owners(self) -> tuple[str | None, ...]:
        """All that have a piece for this leaf."""
        return self.counted or (self.owner,)


class Skeleton(Immutable):
    """The shape of an Optax state, without its arrays."""

    def __init__(self, treedef: PyTreeDef, leaves: tuple[StateLeaf, ...], kinds: tuple[str, ...]):
        self.treedef = treedef
        self.leaves = leaves
        self.kinds = kinds  # the names of the state classes in it
        self._hash = hash(leaves)  # Once: a deep model has thousands of leaves.

    def __eq__(self, other: object) -> bool:
        if self is other:
            return True
        return isinstance(other, Skeleton) and self.leaves == other.leaves and self.treedef == other.treedef

    def __hash__(self) -> int:
        return self._hash

    def undeclared(self) -> list[str]:
        """The names of the counters that the user should declare."""
        return [name_of(leaf.slot) for leaf in self.leaves if leaf.undeclared]

    def require_declared(self, counters: Mapping[str, str]) -> None:
        """Raises if `counters` names something that the state does not have."""
        slots = [leaf.slot for leaf in self.leaves if leaf.owner is None]
        for name in counters:
            if not any(name in (slot, name_of(slot)) for slot in slots):
                raise BadValueError(f"counters has {name!r}, but the state has only {slots}.")

    def __deepcopy__(self, memo: object) -> "Skeleton":
        return self

    def __repr__(self) -> str:
        return f"Skeleton({', '.join(self.kinds)})"


def name_of(slot: str) -> str:
    """The field that a slot ends in: `mu` for `0/mu`."""
    return slot.rpartition("/")[2]


def working(value: jax.Array, wide: bool) -> jax.Array:
    """`value` as Optax gets it. Squared gradients and Adam's epsilon underflow in float16."""
    if value.dtype == jnp.float16 or (wide and value.dtype.itemsize < 4):
        return value.astype(jnp.float32)
    return value


def outline(
    tx: optax.GradientTransformation,
    names: tuple[str, ...],
    types: Sequence[ArrayType],
    counters: Mapping[str, str],
) -> Skeleton:
    """The skeleton of the state that `tx` would make for parameters of these types."""
    found = []  # A skeleton is no array, so the traced function cannot return it.

    def initialise(values: list[jax.Array]) -> None:
        state = tx.init(dict(zip(names, values, strict=True)))
        skeleton, _ = dissect(state, names, counters)
        found.append(skeleton)

    jax.eval_shape(initialise, types)
    return found[0]


def dissect(
    state: optax.OptState, names: tuple[str, ...], counters: Mapping[str, str]
) -> tuple[Skeleton, Pieces]:
    """The skeleton and the pieces of a state that was made for parameters with these paths."""
    is_tree = functools.partial(_is_parameter_tree, set(names))
    kinds = tuple(_kinds(state, is_tree))
    if "LookaheadState" in kinds:
        raise BadValueError(
            "optax.lookahead needs a fast and a slow copy of the parameters, and a model has one. "
            "Run it with plain Optax on ls.parameters(model)."
        )
    nodes, _ = jax.tree.flatten_with_path(state, is_leaf=is_tree)
    owners_in = _owners_by_holder([(where, node) for where, node in nodes if is_tree(node)], names)

    found: list[tuple[StateLeaf, jax.Array]] = []
    for where, node in nodes:
        if is_tree(node):
            found.extend(_owned_leaves(where, node))
            continue
        neighbours: tuple[str, ...] = ()
        if where and np.ndim(node) == 0:
            neighbours = tuple(owners_in.get(where[:-1], ()))
        found.append((_unowned_leaf(state, where, node, neighbours, names, counters), node))

    leaves = tuple(leaf for leaf, _ in found)
    pieces: Pieces = {(leaf.slot, owner): value for leaf, value in found for owner in leaf.owners}
    return Skeleton(jax.tree.structure(state), leaves, kinds), pieces


def _is_parameter_tree(names: set[str], node: PyTree) -> bool:
    """Whether a node of the state is a dict with an entry for each parameter."""
    if not isinstance(node, dict) or node.keys() != names:
        return False
    # `optax.partition` has a dict by label, and its labels may be the paths.
    return not any(isinstance(value, optax.MaskedState) for value in node.values())


def _owners_by_holder(
    trees: Sequence[tuple[KeyPath, PyTree]], names: Sequence[str]
) -> dict[KeyPath, dict[str, None]]:
    """For each node that holds parameter trees, the parameters that have state there, as an ordered set."""
    owners: dict[KeyPath, dict[str, None]] = {}
    for where, tree in trees:
        unmasked = [path for path in names if jax.tree.leaves(tree[path])]
        owners.setdefault(where[:-1], {}).update(dict.fromkeys(unmasked))
    return owners


def _owned_leaves(where: KeyPath, tree: Mapping[str, PyTree]) -> Iterator[tuple[StateLeaf, jax.Array]]:
    """The leaves of a parameter tree, in the order in which JAX flattens it."""
    for path in sorted(tree):
        for inner, value in jax.tree.leaves_with_path(tree[path]):
            yield StateLeaf(_slot(where + inner), path), value


def _unowned_leaf(
    state: optax.OptState,
    where: KeyPath,
    value: jax.Array,
    neighbours: tuple[str, ...],
    names: tuple[str, ...],
    counters: Mapping[str, str],
) -> StateLeaf:
    """A leaf outside the parameter trees: a step count that each parameter keeps, or global state.

    If it is one number, `neighbours` are the parameters whose state lies beside it.
    """
    slot = _slot(where)
    name = name_of(slot)
    declared = counters.get(slot, counters.get(name))
    if declared == "parameter":
        return StateLeaf(slot, None, counted=neighbours or names)
    if declared == "global":
        return StateLeaf(slot, None)

    is_counter: bool | None = False  # None where the transformation is not Optax's, so that we cannot know.
    if "hyperparams" not in slot:
        is_counter = is_own_counter(_holder(state, where), name)
    is_integer = np.ndim(value) == 0 and jnp.issubdtype(jnp.result_type(value), jnp.integer)
    undeclared = is_integer and is_counter is None
    # A Boolean beside the moments says whether they have started, so it goes with them as a count does.
    if neighbours and (is_counter or name == "count" or jnp.result_type(value) == jnp.bool_):
        return StateLeaf(slot, None, counted=neighbours, undeclared=undeclared)
    return StateLeaf(slot, None, beside=bool(neighbours), undeclared=undeclared)


def _holder(state: optax.OptState, where: KeyPath) -> PyTree:
    """The node of a state that a leaf lies directly in."""
    for key in where[:-1]:
        state = dict(paths.children(state))[paths.key_part(key)]
    return state


def _slot(where: KeyPath) -> str:
    return paths.join(tuple(map(paths.key_part, where)))


def _kinds(node: PyTree, is_tree: Callable[[PyTree], bool]) -> Iterator[str]:
    """The names of the state classes in a node, outermost first."""
    if is_tree(node):
        return
    name = type(node).__name__
    if name.endswith(("State", "ApplyEvery")):
        yield name
    for _, child in paths.children(node):
        yield from _kinds(child, is_tree)
