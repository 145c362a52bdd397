"""Takes an Optax state apart by the parameter that each leaf belongs to."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from layerseq import paths
from layerseq.arrays import PyTree
from layerseq.errors import BadValueError
from layerseq.keys import Immutable
from layerseq.upstream.optax import is_own_counter

# A piece of state: its slot, and the path of its parameter or None if it is global.
PieceKey = tuple[str, str | None]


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


class Skeleton(Immutable):
    """The shape of an Optax state, without its arrays."""

    def __init__(self, treedef: Any, leaves: tuple[StateLeaf, ...], kinds: tuple[str, ...]):
        self.treedef, self.leaves = treedef, leaves
        self.kinds = kinds  # the names of the state classes in it
        self._hash = hash(leaves)

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, Skeleton) and self.leaves == other.leaves and self.treedef == other.treedef
        )

    def __hash__(self) -> int:
        return self._hash

    def undeclared(self) -> list[str]:
        """The names of the counters that the user should declare."""
        return [leaf.slot.rpartition("/")[2] for leaf in self.leaves if leaf.undeclared]

    def require_declared(self, counters: Mapping[str, str]) -> None:
        """Raises if `counters` names something that the state does not have."""
        slots = [leaf.slot for leaf in self.leaves if leaf.owner is None]
        for name in counters:
            if not any(name in (slot, slot.rpartition("/")[2]) for slot in slots):
                raise BadValueError(f"counters has {name!r}, but the state has only {slots}.")

    def __deepcopy__(self, memo: object) -> "Skeleton":
        return self

    def __repr__(self) -> str:
        return f"Skeleton({', '.join(self.kinds)})"


def working(value: jax.Array, wide: bool) -> Any:
    """`value` as Optax gets it. Squared gradients and Adam's epsilon underflow in float16."""
    return (
        value.astype(jnp.float32)
        if value.dtype == jnp.float16 or (wide and value.dtype.itemsize < 4)
        else value
    )


def outline(
    tx: optax.GradientTransformation,
    names: tuple[str, ...],
    values: list[jax.Array],
    counters: Mapping[str, str],
) -> Skeleton:
    """The skeleton of the state that `tx` would make for these parameters."""
    found = []
    jax.eval_shape(
        lambda values: found.append(
            dissect(tx.init(dict(zip(names, values, strict=True))), names, counters)[0]
        ),
        values,
    )
    return found[0]


def dissect(
    state: optax.OptState, names: tuple[str, ...], counters: Mapping[str, str]
) -> tuple[Skeleton, dict[PieceKey, jax.Array]]:
    """The skeleton and the pieces of a state that was made for parameters with these paths."""
    keys = set(names)

    def is_tree(node: PyTree) -> bool:
        if not isinstance(node, dict) or node.keys() != keys:
            return False
        return not any(isinstance(value, optax.MaskedState) for value in node.values())  # Those are labels.

    kinds = tuple(_kinds(state, is_tree))
    if "LookaheadState" in kinds:
        raise BadValueError(
            "optax.lookahead needs a fast and a slow copy of the parameters, and a model has one. "
            "Run it with plain Optax on ls.parameters(model)."
        )
    nodes = jax.tree.flatten_with_path(state, is_leaf=is_tree)[0]
    siblings: dict[Any, dict[str, None]] = {}
    for where, node in nodes:
        if is_tree(node):
            siblings.setdefault(where[:-1], {}).update({p: None for p in names if jax.tree.leaves(node[p])})

    leaves, pieces = [], {}
    for where, node in nodes:
        slot = _slot(where)
        if is_tree(node):
            for path in sorted(node):
                for inner, value in jax.tree.flatten_with_path(node[path])[0]:
                    leaves.append(StateLeaf(_slot(where + inner), path))
                    pieces[leaves[-1].slot, path] = value
            continue
        owners = tuple(siblings.get(where[:-1], ())) if where and np.ndim(node) == 0 else ()
        name = slot.rpartition("/")[2]
        declared = counters.get(slot, counters.get(name))
        known = is_own_counter(_holder(state, where), name) if "hyperparams" not in slot else False
        is_integer = np.ndim(node) == 0 and jnp.issubdtype(jnp.result_type(node), jnp.integer)
        undeclared = is_integer and declared is None and known is None
        is_counted = known or name == "count" or (owners and jnp.result_type(node) == jnp.bool_)
        counted = owners if is_counted and not declared else ()
        if declared == "parameter":
            counted = owners or names
        if counted:
            leaves.append(StateLeaf(slot, None, counted=counted, undeclared=undeclared))
            pieces.update({(slot, path): node for path in counted})
        else:
            leaves.append(StateLeaf(slot, None, beside=bool(owners) and not declared, undeclared=undeclared))
            pieces[slot, None] = node
    return Skeleton(jax.tree.structure(state), tuple(leaves), kinds), pieces


def _holder(state: optax.OptState, where: jax.tree_util.KeyPath) -> Any:
    """The part of a state that a leaf lies directly in."""
    for key in where[:-1]:
        state = dict(paths.children(state))[paths.key_part(key)]
    return state


def _slot(where: jax.tree_util.KeyPath) -> str:
    return paths.join(tuple(map(paths.key_part, where)))


def _kinds(node: PyTree, is_tree: Callable[[PyTree], bool]) -> Iterator[str]:
    if not is_tree(node):
        if type(node).__name__.endswith(("State", "ApplyEvery")):
            yield type(node).__name__
        for _, child in paths.children(node):
            yield from _kinds(child, is_tree)
