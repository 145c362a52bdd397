"""Finds layers that the traced call did not reach, and that an edit of the units may break.

A trace says nothing of code that did not run. Within the model, this goes by what is certain: layerseq's
containers hand a layer only whole outputs, while a user's module may hand anything to anything. Another
model that shares some of the arrays is noticed through its optimizer.
"""

import gc
from collections.abc import Collection, Iterable, Sequence

import jax
from flax import nnx

from layerseq import paths
from layerseq.arrays import Shape
from layerseq.containers.branches import Parallel, Zip
from layerseq.containers.sequential import Residual, Sequential
from layerseq.containers.switch import Switch
from layerseq.errors import StructureError
from layerseq.optim.optimizer import serving, state_in
from layerseq.paths import Visit, walk

_CONTAINERS = (Sequential, Residual, Parallel, Zip, Switch)


class Region:
    """The smallest part of a model that holds all the arrays with the units."""

    def __init__(self, members: Iterable[Visit], count: int, lengths: Collection[int]):
        """`lengths` are those of the axes that carry the `count` units."""
        self._count, self._lengths = count, lengths
        ancestries = [_ancestry(visit) for visit in members]
        self._shared = ancestries[0][:-1]  # from the model down to the part
        for ancestry in ancestries:
            self._shared = self._shared[: _in_common(self._shared, ancestry)]
        children = [ancestry[len(self._shared)].number for ancestry in ancestries]
        self._span = range(min(children), max(children) + 1)

    def contains(self, visit: Visit) -> bool:
        """Whether this lies in the part; in a `Sequential`, from the first to the last layer with units."""
        depth = len(self._shared)
        if self._depth(visit) < depth or visit is self._shared[-1]:
            return False
        return type(self._shared[-1].value) is not Sequential or _ancestry(visit)[depth].number in self._span

    def _depth(self, visit: Visit) -> int:
        return _in_common(self._shared, _ancestry(visit))

    def may_read(self, array: Visit, shape: Shape) -> bool:
        """Whether the units may reach an array at this place, and of this shape."""
        if self.contains(array):  # They may come flattened, or beside others.
            return any(size >= self._count for size in shape)
        if all(type(visit.value) in _CONTAINERS for visit in self._shared[: self._depth(array)]):
            return False
        return any(size in self._lengths or size % self._count == 0 for size in shape)


def bare_branches(everything: Iterable[Visit]) -> list[Visit]:
    """The branches of each `Switch` that have no parameters, so that no array tells whether they ran."""
    branches = [visit for visit in everything if visit.above and isinstance(visit.above.value, Switch)]
    return [
        branch
        for branch in branches
        if callable(branch.value) and not any(isinstance(node, nnx.Param) for _, node in walk(branch.value))
    ]


def _ancestry(visit: Visit) -> list[Visit]:
    """The visits from the model down to this one."""
    ancestry = [visit]
    while ancestry[-1].above is not None:
        ancestry.append(ancestry[-1].above)
    return ancestry[::-1]


def _in_common(first: list[Visit], second: list[Visit]) -> int:
    return sum(one is other for one, other in zip(first, second, strict=False))


def require_unshared(model: nnx.Module, variables: Sequence[nnx.Variable[jax.Array]], path: str) -> None:
    """Raises if another model shares some of these Variables, and has its own layers that may read them."""
    if _foreign_parameter(model, variables) is None:
        return
    gc.collect()  # A model that the user has dropped may live on in a cycle.
    foreign = _foreign_parameter(model, variables)
    if foreign is not None:
        raise StructureError(
            f"the units of '{path}' lie in layers that another model shares, and its '{foreign}' may read "
            "them. Put both models in one module, and pass a call= that runs both; or delete the other "
            "model's optimizer if you no longer need that model."
        )


def _foreign_parameter(model: nnx.Module, variables: Sequence[nnx.Variable[jax.Array]]) -> str | None:
    """A parameter that only the other model has."""
    links = [state_in(each).link for each in serving(variables)]
    others = [link.model for link in links if link and link.model is not model]
    if not others:
        return None
    own = paths.ids_under(model)
    for other in others:
        if paths.ids_under(other).issuperset(map(id, variables)):  # They stay within what both have.
            continue
        for parts, node in paths.walk(other):
            if isinstance(node, nnx.Param) and id(node) not in own:
                return paths.join(parts)
    return None
