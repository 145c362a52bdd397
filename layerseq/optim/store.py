"""Holds optimizer state in NNX Variables, stacked as the model's parameters are packed."""

from collections.abc import Container, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from layerseq import devices
from layerseq.arrays import is_key, is_on_host, kind_of, type_of
from layerseq.compiler import stack, unstack
from layerseq.optim.slots import ArrayOrStruct, PieceKey
from layerseq.paths import Immutable, OwnPytree
from layerseq.upstream.traces import is_tracing

# The paths of the parameters in each group.
Groups = tuple[tuple[str, ...], ...]
_compiled_copy = jax.jit(jnp.copy)  # Quicker than without jit.


class Bucket(NamedTuple):
    """One stored array: a slot of one parameter (or of None), or that slot of several, stacked."""

    slot: str
    owners: tuple[str | None, ...]

    @classmethod
    def shared(cls, slot: str) -> "Bucket":
        """That of a slot which belongs to no parameter."""
        return cls(slot, (None,))

    @property
    def stacked(self) -> bool:
        return len(self.owners) > 1

    @property
    def is_global(self) -> bool:
        return self.owners[0] is None

    @property
    def paths(self) -> list[str]:
        """The parameters that it belongs to; none if it is global."""
        return [owner for owner in self.owners if owner is not None]

    def pieces(self) -> list[PieceKey]:
        return [(self.slot, owner) for owner in self.owners]

    def piece_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The shape of each piece, if the bucket's array has this one."""
        if self.stacked:
            return shape[1:]
        return shape


class BucketArrays(dict[Bucket, jax.Array]):
    """The state in a step. A group has several buckets in one slot if its rows could not be stacked there."""

    def of_group(self, slot: str, paths: tuple[str, ...], missing: bool = False) -> jax.Array | None:
        """What a group has in one slot, with `missing` in a row that has nothing; None if no row has."""
        buckets = self._buckets(slot, paths)
        if not buckets:
            return None
        if buckets[0].owners == paths:
            return self[buckets[0]]
        pieces = [self[bucket] if bucket.stacked else self[bucket][None] for bucket in buckets]
        row_of = {path: row for row, path in enumerate(path for bucket in buckets for path in bucket.paths)}
        rows = jnp.concatenate([*pieces, jnp.full_like(pieces[0][:1], missing)])
        return jnp.take(rows, np.array([row_of.get(path, len(row_of)) for path in paths]), axis=0)

    def by_bucket(
        self, slot: str, paths: tuple[str, ...], value: jax.Array
    ) -> Iterator[tuple[Bucket, jax.Array]]:
        """The inverse: each of a group's buckets in one slot, with its rows of the group's `value`."""
        row_of = {path: row for row, path in enumerate(paths)}
        for bucket in self._buckets(slot, paths):
            picked = np.array([row_of[path] for path in bucket.paths])
            if bucket.owners == paths:
                yield bucket, value
            elif bucket.stacked:
                yield bucket, jnp.take(value, picked, axis=0)
            else:
                yield bucket, jnp.take(value, picked[0], axis=0)

    def _buckets(self, slot: str, paths: tuple[str, ...]) -> list[Bucket]:
        whole = Bucket(slot, paths)
        if whole in self:
            return [whole]
        if len(paths) == 1:
            return []
        members = set(paths)
        return [bucket for bucket in self if bucket.slot == slot and bucket.owners[0] in members]


# The Variable of each bucket.
_ByBucket = dict[Bucket, nnx.Variable[jax.Array]]


class BucketIndex(Immutable):
    """The buckets of a store, and the groups of parameters that they follow; None if nothing is stacked."""

    def __init__(self, buckets: Sequence[Bucket], groups: Groups | None):
        self.buckets = tuple(buckets)
        self.groups = groups
        self._hash = hash((self.buckets, groups))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, BucketIndex) and (self.buckets, self.groups) == (other.buckets, other.groups)

    def __hash__(self) -> int:
        return self._hash


@jax.tree_util.register_pytree_with_keys_class
class Store(OwnPytree):
    """The pieces of an optimizer's state.

    To JAX and Flax it always has one Variable for each piece: it is unstacked when they look.
    """

    index: BucketIndex
    variables: list[nnx.Variable[jax.Array]]

    def __init__(self, pieces: Mapping[PieceKey, ArrayOrStruct]):
        buckets = [Bucket(slot, (owner,)) for slot, owner in pieces]
        variables = map(_variable, _unshared(pieces.values()))
        self._adopt(dict(zip(buckets, variables, strict=True)), None)

    def tree_flatten_with_keys(self) -> tuple[list[tuple[object, nnx.Variable[jax.Array]]], BucketIndex]:
        self.regroup(None)
        keys = map(_tree_key, self.index.buckets)
        return list(zip(keys, self.variables, strict=True)), self.index

    @classmethod
    def tree_unflatten(cls, index: BucketIndex, variables: Sequence[nnx.Variable[jax.Array]]) -> "Store":
        store = object.__new__(cls)
        store.index = index
        store.variables = list(variables)
        return store

    def arrays(self) -> list[jax.Array]:
        """The array of each bucket."""
        return [variable.get_raw_value() for variable in self.variables]

    def assign(self, arrays: Sequence[jax.Array]) -> None:
        """Replaces the array of each bucket."""
        for variable, array in zip(self.variables, arrays, strict=True):
            variable.set_raw_value(array)

    def arrays_with(self, pieces: Mapping[PieceKey, np.ndarray]) -> list[jax.Array]:
        """The arrays with some pieces replaced. They are stacked as now, so nothing is traced again."""
        arrays = self.arrays()
        for number, bucket in enumerate(self.index.buckets):
            changed = [(row, pieces[key]) for row, key in enumerate(bucket.pieces()) if key in pieces]
            if not changed:
                continue
            values = np.array(arrays[number])
            for row, piece in changed:
                values[row if bucket.stacked else ...] = piece
            arrays[number] = devices.placed_like(values, arrays[number])
        return arrays

    def on_host(self, owners: Container[str | None]) -> dict[PieceKey, np.ndarray]:
        """The pieces of some parameters. Unlike `pieces`, it compiles nothing."""
        found = {}
        for bucket, array in zip(self.index.buckets, self.arrays(), strict=True):
            for row, (slot, owner) in enumerate(bucket.pieces()):
                if owner in owners and not is_key(array):
                    found[slot, owner] = np.asarray(array)[row if bucket.stacked else ...]
        return found

    def types(self) -> dict[PieceKey, jax.ShapeDtypeStruct]:
        """The type of every piece. It can be read while the arrays are held."""
        return {
            key: jax.ShapeDtypeStruct(bucket.piece_shape(kind.shape), kind.dtype, weak_type=kind.weak_type)
            for bucket, kind in zip(self.index.buckets, map(type_of, self.arrays()), strict=True)
            for key in bucket.pieces()
        }

    def keys(self) -> set[PieceKey]:
        """Those of all pieces."""
        return {key for bucket in self.index.buckets for key in bucket.pieces()}

    def stacked_variables(self) -> list[nnx.Variable[jax.Array]]:
        """The Variables whose first axis goes over parameters."""
        pairs = zip(self.index.buckets, self.variables, strict=True)
        return [variable for bucket, variable in pairs if bucket.stacked]

    def variable(self, slot: str) -> nnx.Variable[jax.Array]:
        """The Variable of a global slot."""
        return self.variables[self.index.buckets.index(Bucket.shared(slot))]

    def pieces(self, slot: str | None = None) -> Iterator[tuple[PieceKey, jax.Array]]:
        """Every piece, or those of one slot, unstacked."""
        for bucket, array in zip(self.index.buckets, self.arrays(), strict=True):
            if slot is not None and bucket.slot != slot:
                continue
            if bucket.stacked:
                yield from zip(bucket.pieces(), unstack(array), strict=True)
            else:
                yield bucket.pieces()[0], array

    def pieces_of(self, path: str) -> dict[str, jax.Array]:
        """The pieces of one parameter, by slot."""
        found = {}
        for bucket, array in zip(self.index.buckets, self.arrays(), strict=True):
            if path not in bucket.owners:
                continue
            if bucket.stacked:
                found[bucket.slot] = array[bucket.owners.index(path)]
            else:
                found[bucket.slot] = array
        return found

    def regroup(self, groups: Groups | None) -> None:
        """Stacks the state of each group of parameters, and unstacks all other state.

        The step counts of all parameters become one vector, the groups' first and the others' by path.

        It goes one bucket at a time, so the state is never held twice and is whole if interrupted.
        """
        if groups == self.index.groups:
            return
        variables = dict(zip(self.index.buckets, self.variables, strict=True))
        stacked = [bucket for bucket in variables if bucket.stacked]
        for bucket in stacked:
            _unstack(variables, bucket)
            is_last = bucket is stacked[-1]
            self._adopt(variables, None if is_last else self.index.groups)
        if groups is not None:
            for bucket in _stacked_buckets(variables, groups):
                _stack(variables, bucket)
                self._adopt(variables, groups)
        self._adopt(variables, groups)

    def _adopt(self, variables: _ByBucket, groups: Groups | None) -> None:
        order = sorted(variables, key=_place_of)
        # In one statement, so that an interrupt cannot come between the two.
        vars(self).update(index=BucketIndex(order, groups), variables=[variables[bucket] for bucket in order])


def _place_of(bucket: Bucket) -> tuple[str, str]:
    return bucket.slot, bucket.owners[0] or ""


def _tree_key(bucket: Bucket) -> jax.tree_util.DictKey:
    slot, path = _place_of(bucket)
    return jax.tree_util.DictKey(f"{slot}:{path}".replace("/", "|"))  # Orbax makes file names of these.


def _unstack(variables: _ByBucket, bucket: Bucket) -> None:
    """Replaces a stacked bucket with one for each owner."""
    values = unstack(variables.pop(bucket).get_raw_value())
    for owner, value in zip(bucket.owners, values, strict=True):
        variables[Bucket(bucket.slot, (owner,))] = _variable(value)


def _stack(variables: _ByBucket, bucket: Bucket) -> None:
    """Replaces the bucket of each owner with this stacked one."""
    values = [variables.pop(Bucket(bucket.slot, (owner,))).get_raw_value() for owner in bucket.owners]
    variables[bucket] = _variable(stack(values))


def _stacked_buckets(variables: _ByBucket, groups: Groups) -> list[Bucket]:
    """The stacked buckets that these lone ones make, if the parameters lie in these groups."""
    group_of = {path: number for number, group in enumerate(groups) for path in group}
    alike: dict[tuple[str, int | None, Hashable], list[str]] = {}
    for (slot, (owner,)), variable in variables.items():
        if owner is None:
            continue
        value = variable.get_raw_value()
        is_count = not value.ndim and jnp.issubdtype(value.dtype, jnp.integer)
        if is_count:
            alike.setdefault((slot, None, kind_of(value)), []).append(owner)
        elif owner in group_of and not is_on_host(value):
            alike.setdefault((slot, group_of[owner], kind_of(value)), []).append(owner)

    position = {path: number for number, path in enumerate(group_of)}
    buckets = []
    for (slot, _, _), owners in alike.items():
        if len(owners) > 1:
            owners.sort(key=lambda path: (position.get(path, len(position)), path))
            buckets.append(Bucket(slot, tuple(owners)))
    return buckets


def _unshared(arrays: Iterable[ArrayOrStruct]) -> list[ArrayOrStruct]:
    """The arrays, with copies of those that occur again. `nnx.jit` cannot donate one twice."""
    result: list[ArrayOrStruct] = []
    seen = set()
    for array in arrays:
        if id(array) in seen and isinstance(array, jax.Array) and not is_tracing():
            result.append(_copy(array))
        else:
            result.append(array)
            seen.add(id(array))
    return result


def _copy(array: jax.Array) -> jax.Array:
    if devices.is_eager() and devices.is_unplaced(array) and not is_key(array):
        return jax.device_put(array, may_alias=False)  # That compiles nothing.
    return _compiled_copy(array)


def _variable(value: ArrayOrStruct) -> nnx.Variable[jax.Array]:
    if not isinstance(value, ArrayOrStruct):  # A user's transformation may keep Python numbers.
        value = jnp.asarray(value)
    return nnx.OptState(value)
