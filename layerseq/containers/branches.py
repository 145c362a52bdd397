"""Containers that run layers side by side, and `Splat`."""

from collections.abc import Mapping, Sequence
from typing import Any

from flax import nnx

from layerseq import paths
from layerseq.arrays import PyTree, describe
from layerseq.containers import channels
from layerseq.containers.calls import call_layer, inside_layer
from layerseq.containers.keywords import Router, require_takers, route
from layerseq.containers.layer_list import LayerList, stored
from layerseq.containers.merges import add
from layerseq.errors import BadTypeError, StructureError
from layerseq.paths import Keywords, Layer, unwrapped


class _Branches(LayerList):
    """Branches whose outputs go to a merge."""

    def __init__(self, *branches: Any, merge: Layer | None = None):
        super().__init__(*branches)
        self.merge = merge

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "merge" and value is not None:
            # Unmarked, Flax would treat a new merge like the one before it.
            is_data = not isinstance(stored(value, "merge"), paths.Bare)
            value = nnx.data(value) if is_data else nnx.static(value)
        super().__setattr__(name, value)

    def _receivers(self) -> list[Any]:
        if self.merge is None:
            return list(self)
        return [*self, self.merge]

    def _run(self, inputs: Sequence[PyTree], kwargs: Keywords) -> PyTree:
        require_takers(self, kwargs)
        fed = zip(paths.labels_of(self), self, inputs, strict=True)
        outputs = tuple(call_layer(self, label, branch, x, kwargs) for label, branch, x in fed)
        if self.merge is None:
            return outputs
        merged = call_layer(self, "merge", self.merge, outputs, kwargs)
        if type(self.merge).__module__.startswith("layerseq") or self.merge is add:
            channels.note_merge(outputs, merged)
        return merged


class Parallel(_Branches):
    """Gives one input to every branch, and the tuple of their outputs to `merge`.

    >>> ls.Parallel(lambda x: x + 1, lambda x: x * 2)(3)
    (4, 6)
    >>> ls.Parallel(lambda x: x + 1, lambda x: x * 2, merge=ls.add)(3)
    10

    Args:
        *branches: Layers, one iterable of layers, or one dict of name to layer.
        merge: A function of the tuple of outputs, such as `ls.add`. With None, the tuple is the result.
    """

    def __call__(self, x: PyTree, /, **kwargs: Any) -> PyTree:
        return self._run([x] * len(self), kwargs)

    def _empty(self) -> "Parallel":
        return Parallel(merge=self.merge)


class Zip(_Branches):
    """Gives the i-th element of a tuple or list to the i-th branch, and their outputs to `merge`.

    >>> ls.Zip(lambda x: x + 1, lambda x: x * 2)((3, 5))
    (4, 10)

    Args:
        *branches: Layers, one iterable of layers, or one dict of name to layer.
        merge: A function of the tuple of outputs, such as `ls.add`. With None, the tuple is the result.

    Raises:
        LayerseqError: From a call, if the input does not have one element for each branch.
    """

    def __call__(self, x: Sequence[PyTree], /, **kwargs: Any) -> PyTree:
        if not isinstance(x, tuple | list):
            raise BadTypeError(f"Zip takes a tuple or list with one input per branch, got {describe(x)}.")
        if len(x) != len(self):
            raise StructureError(
                f"Zip has {len(self)} branches, but got {len(x)} inputs. Pass one per branch."
            )
        return self._run(x, kwargs)

    def _empty(self) -> "Zip":
        return Zip(merge=self.merge)


class Splat(Router):
    """Unpacks its input: `layer(*x)` for a tuple or list, `layer(**x)` for a dict.

    >>> ls.Splat(lambda a, b: a - b)((5, 3))
    2

    Where the input and the call's keywords both give a parameter, that is Python's `TypeError`.

    Args:
        layer: The layer that takes several arguments.
    """

    def __init__(self, layer: Layer):
        self.layer = unwrapped(stored(layer, "the layer of Splat"))

    def _receivers(self) -> list[Any]:
        return [self.layer]

    def __call__(self, x: PyTree, /, **kwargs: Any) -> PyTree:
        require_takers(self, kwargs)
        if not isinstance(x, tuple | list | Mapping):
            raise BadTypeError(f"Splat unpacks a tuple, a list or a dict, got {describe(x)}.")
        with inside_layer(self, "layer", self.layer, x):
            if isinstance(x, Mapping):
                return self.layer(**x, **route(self.layer, kwargs))
            return self.layer(*x, **route(self.layer, kwargs))
