"""Takes apart the arguments that are differentiated: into modules, arrays, and all else."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
from flax import nnx

from layerseq.arrays import PyTree
from layerseq.autodiff.structure import Filter, Parameters
from layerseq.autodiff.tangent import Tangent
from layerseq.paths import is_node

# A leaf of an argument: the argument's position, and the leaf's in it.
LeafIndex = tuple[int, int]


class Differentiated:
    """The arguments at `positions`. Their arrays that pass `is_free` are primals beside the parameters."""

    def __init__(
        self, args: Sequence[Any], positions: Iterable[int], wrt: Filter, is_free: Callable[[Any], bool]
    ):
        self._structures = {}
        self._module_places: list[LeafIndex] = []
        self.models: list[tuple[nnx.Module, Parameters]] = []
        self.free: dict[LeafIndex, jax.Array] = {}
        # What travels in the graph: each other argument, and the other leaves of these.
        self.fixed = list(args)
        for position in positions:
            leaves, self._structures[position] = jax.tree.flatten(args[position], is_leaf=is_node)
            for number, leaf in enumerate(leaves):
                if isinstance(leaf, nnx.Pytree):
                    self._module_places.append((position, number))
                    self.models.append((leaf, Parameters(leaf, wrt)))  # type: ignore[arg-type]
                elif is_free(leaf):
                    self.free[position, number] = leaf
                    leaves[number] = None
            self.fixed[position] = leaves

    def has_any(self, position: int) -> bool:
        """Whether there is something to differentiate in an argument."""
        return any(place[0] == position for place in (*self._module_places, *self.free))

    def rebuilt(self, fixed: Sequence[Any], free: Mapping[LeafIndex, jax.Array]) -> list[Any]:
        """The arguments, from a transform's own versions of `fixed` and `free`."""
        args = list(fixed)
        for position, structure in self._structures.items():
            leaves = [free.get((position, number), leaf) for number, leaf in enumerate(fixed[position])]
            args[position] = jax.tree.unflatten(structure, leaves)
        return args

    def gradients(
        self, tangents: Sequence[Tangent], free: Mapping[LeafIndex, jax.Array]
    ) -> dict[int, PyTree]:
        """By position, each argument with gradients for its modules and free arrays, and None elsewhere."""
        found = dict(zip(self._module_places, tangents, strict=True)) | dict(free)
        gradients = {}
        for position, structure in self._structures.items():
            leaves = [found.get((position, number)) for number in range(len(self.fixed[position]))]
            gradients[position] = jax.tree.unflatten(structure, leaves)
        return gradients
