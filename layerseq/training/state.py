"""The packed arrays of a team, taken from its models and put back."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from layerseq.errors import StructureError
from layerseq.execution.cache import Key
from layerseq.graph.difference import difference
from layerseq.graph.tracing import kind_of, type_of
from layerseq.packing import storage
from layerseq.training.holding import Holding
from layerseq.training.interrupts import uninterrupted
from layerseq.training.meshes import Placement, copy, on_host, put


class State:
    """One array for each part of the layout; in an ensemble, with a leading axis of members.

    An array is *owned* once it is a copy that may be donated. The models have then let go of theirs,
    one array at a time, so that the weights are never held twice.
    """

    def __init__(self, roots: Sequence[Sequence[Any]], placement: Placement, ensemble: bool):
        self.holdings = [Holding(member) for member in roots]
        self._placement, self._ensemble = placement, ensemble
        first = self.holdings[0]
        for number, holding in enumerate(self.holdings):
            if holding.key != first.key or holding.kinds != first.kinds:
                raise _unlike(roots[0], roots[number], number)
        self.width = -(-len(roots) // placement.members_multiple) * placement.members_multiple
        self.arrays: list[Any] = [None] * len(first.parts)
        self._owned: set[int] = set()
        self._changed: set[int] = set()
        try:
            with uninterrupted():
                self._gather(placement)
        except BaseException:
            self.restore()
            raise
        mesh = next((s.mesh for s in self.shardings if isinstance(s, NamedSharding)), None)
        self.replicated = mesh and NamedSharding(mesh, PartitionSpec())
        self.signature = Key((first.key, tuple(map(kind_of, self.arrays))))

    def _gather(self, placement: Placement) -> None:
        first = self.holdings[0]
        for number, is_pack in enumerate(first.stacked):
            if self._ensemble:
                rows = [holding.read(number) for holding in self.holdings]
                self.arrays[number] = storage.stack(rows + rows[:1] * (self.width - len(rows)))
            else:
                self.arrays[number] = first.read(number)
                if is_pack:
                    self._release(number)
        storage.make_room(sum(array.size * array.dtype.itemsize for array in map(type_of, self.arrays)))
        self.shardings = placement.state(self.arrays, first.stacked)
        for number, sharding in enumerate(self.shardings):
            array = self.arrays[number]
            if sharding is not None and getattr(array, "sharding", None) != sharding:
                self.arrays[number] = put(array, sharding)
                if not self._ensemble:  # It stays on the mesh afterwards.
                    self._changed.add(number)
            elif not isinstance(array, jax.Array):
                self.arrays[number] = jnp.asarray(array)

    def _release(self, number: int) -> None:
        self._owned.add(number)
        for holding in self.holdings:
            holding.release(number)

    def own(self, numbers: Sequence[int]) -> None:
        """Makes these arrays safe to donate."""
        for number in numbers:
            if number not in self._owned:
                if not self._ensemble:
                    self.arrays[number] = jax.block_until_ready(copy(self.arrays[number]))
                self._release(number)

    def split(self, changing: Sequence[int]) -> tuple[dict[int, Any], dict[int, Any]]:
        """The arrays that a step changes, and the others."""
        fixed = dict(enumerate(self.arrays))
        return {number: fixed.pop(number) for number in changing}, fixed

    def replace(self, arrays: dict[int, Any]) -> None:
        """Takes a step's new arrays."""
        for number, array in arrays.items():
            self.arrays[number] = array

    def fetch(self, tree: Any) -> Any:
        """Small results as NumPy arrays, in every process."""
        if self._placement.is_shared:
            tree = jax.tree.map(lambda array: put(array, self.replicated), tree)
        return jax.device_get(tree)

    def restore(self) -> None:
        """Puts the current arrays back in the models."""
        for number in sorted(self._owned | self._changed):
            array, self.arrays[number] = self.arrays[number], None
            if array.is_deleted():  # A call failed on the device, after donation.
                continue
            rows = storage.unstack(self._local(array)) if self._ensemble else [self._placement.final(array)]
            for holding, row in zip(self.holdings, rows, strict=False):
                holding.restore(number, row)

    def _local(self, array: Any) -> Any:
        """Members that were spread over devices come back as `fit` would leave them, on the default one."""
        if array.sharding.num_devices == 1:
            return array
        return on_host(put(array, self.replicated), jnp.asarray)

    def require_untouched(self) -> None:
        """Raises if other code changed a model while it was held."""
        for holding in self.holdings:
            holding.require_untouched()


def _unlike(first: Sequence[Any], other: Sequence[Any], number: int) -> StructureError:
    found = difference(first[0], other[0]) or (
        "their optimizers differ (to vary a rate, use optax.inject_hyperparams)"
    )
    return StructureError(
        f'members 0 and {number} are not alike: {found}. Use method="sequential" for unlike members.'
    )
