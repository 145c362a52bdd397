"""Holds optimizer state in NNX Variables, stacked as the model's parameters are packed."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from layerseq.arrays import is_on_host, kind_of
from layerseq.keys import Immutable
from layerseq.optim.slots import PieceKey
from layerseq.packs import rows
from layerseq.paths import OwnPytree
from layerseq.upstream.traces import is_tracing

Groups = tuple[tuple[str, ...], ...]
_copy = jax.jit(jnp.copy)  # Quicker than without jit.


class Bucket(NamedTuple):
    """One stored array: a slot of one parameter (or of None), or that slot of several, stacked."""

    slot: str
    owners: tuple[str | None, ...]

    @property
    def stacked(self) -> bool:
        return len(self.owners) > 1

    def pieces(self) -> list[PieceKey]:
        return [(self.slot, owner) for owner in self.owners]


class Index(Immutable):
    """The buckets of a store, and the groups of parameters that they follow; None if nothing is stacked."""

    def __init__(self, buckets: Sequence[Bucket], groups: Groups | None):
        self.buckets, self.groups = tuple(buckets), groups
        self._hash = hash((self.buckets, groups))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Index) and (self.buckets, self.groups) == (other.buckets, other.groups)

    def __hash__(self) -> int:
        return self._hash


@jax.tree_util.register_pytree_with_keys_class
class Store(OwnPytree):
    """The pieces of an optimizer's state.

    To JAX and Flax it always has one Variable for each piece: it is unstacked when they look.
    """

    index: Index
    variables: list[nnx.Variable[jax.Array]]

    def __init__(self, pieces: Mapping[PieceKey, jax.Array]):
        buckets = [Bucket(slot, (owner,)) for slot, owner in pieces]
        self._hold(dict(zip(buckets, map(_variable, _unshared(pieces.values())), strict=True)), None)

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], Index]:
        self.regroup(None)
        # Orbax makes file names of these.
        names = [f"{bucket.slot}:{bucket.owners[0] or ''}".replace("/", "|") for bucket in self.index.buckets]
        return list(zip(map(jax.tree_util.DictKey, names), self.variables, strict=True)), self.index

    @classmethod
    def tree_unflatten(cls, index: Index, variables: Sequence[nnx.Variable[jax.Array]]) -> "Store":
        store = object.__new__(cls)
        store.index, store.variables = index, list(variables)
        return store

    def arrays(self) -> list[jax.Array]:
        """The array of each bucket."""
        return [variable.get_raw_value() for variable in self.variables]

    def assign(self, arrays: Sequence[jax.Array]) -> None:
        """Replaces the array of each bucket."""
        for variable, array in zip(self.variables, arrays, strict=True):
            variable.set_raw_value(array)

    def variable(self, slot: str) -> Any:
        """The Variable of a global slot."""
        return self.variables[self.index.buckets.index(Bucket(slot, (None,)))]

    def pieces(self, slot: str | None = None) -> Iterator[tuple[PieceKey, Any]]:
        """Every piece, or those of one slot, unstacked."""
        for bucket, array in zip(self.index.buckets, self.arrays(), strict=True):
            if slot in (None, bucket.slot):
                yield from zip(
                    bucket.pieces(), rows.unstack(array) if bucket.stacked else [array], strict=True
                )

    def regroup(self, groups: Groups | None) -> None:
        """Stacks the state of each group of parameters, and unstacks all other state.

        The step counts of all parameters become one vector, the groups' first and the others' by path.

        It goes one bucket at a time, so the state is never held twice and is whole if interrupted.
        """
        if groups == self.index.groups:
            return
        group_of = {path: number for number, group in enumerate(groups or ()) for path in group}
        position = {path: i for i, path in enumerate(group_of)}
        held = dict(zip(self.index.buckets, self.variables, strict=True))
        for bucket in [bucket for bucket in held if bucket.stacked]:
            values = rows.unstack(held.pop(bucket).get_raw_value())
            held.update(
                (Bucket(bucket.slot, (o,)), _variable(v)) for o, v in zip(bucket.owners, values, strict=True)
            )
            del values
            self._hold(held, self.index.groups if any(b.stacked for b in held) else None)
        wanted: dict[Any, list[jax.Array]] = {}
        for (slot, (owner,)), variable in held.items():
            value = variable.get_raw_value()
            if (
                groups is not None
                and owner is not None
                and not value.ndim
                and jnp.issubdtype(value.dtype, jnp.integer)
            ):
                wanted.setdefault((slot, None, kind_of(value)), []).append(owner)
            elif owner in group_of and not is_on_host(value):
                wanted.setdefault((slot, group_of[owner], kind_of(value)), []).append(owner)
        value = None
        for (slot, _, _), owners in wanted.items():
            if len(owners) > 1:
                owners.sort(key=lambda path: (position.get(path, len(position)), path))
                pack = rows.stack([held.pop(Bucket(slot, (owner,))).get_raw_value() for owner in owners])
                held[Bucket(slot, tuple(owners))] = _variable(pack)
                self._hold(held, groups)
        self._hold(held, groups)

    def _hold(self, held: Mapping[Bucket, jax.Array], groups: Groups | None) -> None:
        order = sorted(held, key=lambda bucket: (bucket.slot, bucket.owners[0] or ""))
        vars(self).update(index=Index(order, groups), variables=[held[bucket] for bucket in order])


def _unshared(arrays: Iterable[jax.Array]) -> list[jax.Array]:
    """The arrays, with copies of those that occur again. `nnx.jit` cannot donate one twice."""
    result, first = list(arrays), dict[int, int]()
    for index, array in enumerate(result):
        if first.setdefault(id(array), index) != index and isinstance(array, jax.Array) and not is_tracing():
            result[index] = _copy(array)
    return result


def _variable(value: jax.Array) -> nnx.Variable[jax.Array]:
    return nnx.OptState(value if isinstance(value, jax.Array | jax.ShapeDtypeStruct) else jnp.asarray(value))
