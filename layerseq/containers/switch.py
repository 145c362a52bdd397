"""`Switch`: runs one of its branches, chosen by an index that may be traced."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from layerseq import paths
from layerseq.arrays import Array, PyTree, describe
from layerseq.compiler import switch
from layerseq.containers.alarms import checked
from layerseq.containers.calls import call_layer
from layerseq.containers.keywords import Consumed, require_takers
from layerseq.containers.layer_list import LayerList
from layerseq.errors import BadIndexError, BadTypeError
from layerseq.paths import Keywords
from layerseq.upstream.traces import is_tracer


class Switch(LayerList):
    """Runs the branch that `index` names. The others count as unused, so an optimizer skips them.

    >>> ls.Switch(lambda x: x + 1, lambda x: x * 2)(3, index=1)
    6

    `index` is a name or a position from 0, and may be traced: one compilation then serves all
    branches, which must give outputs of one shape and dtype. Out of range, it is an error.

    Args:
        *branches: Layers, one iterable of layers, or one dict of name to layer.
    """

    def __call__(self, x: PyTree, /, *, index: int | str | np.integer | Array, **kwargs: Any) -> PyTree:
        require_takers(self, kwargs)
        kwargs = {**kwargs, Consumed("index"): index}
        if isinstance(index, str):
            return call_layer(self, index, self[self._position(index)], x, kwargs)
        if np.ndim(index) or not jnp.issubdtype(jnp.result_type(index), jnp.integer):
            raise BadTypeError(
                f"Switch takes one integer index or a name, got {describe(index)}. "
                "For an index per example, call it under jax.vmap."
            )
        message = f"Switch index {{}} is out of range for {len(self)} branches."
        if len(self) and isinstance(index, jax.Array) and is_tracer(index):
            last = min(len(self) - 1, jnp.iinfo(index.dtype).max)  # A narrow dtype may not hold the length.
            y = self._call_traced(x, index, kwargs)
            is_outside = (index < 0) | (index > last)
            return checked(y, is_outside, BadIndexError, message, index)
        if not len(self) or not 0 <= int(index) < len(self):
            raise BadIndexError(message.format(index))
        position = int(index)
        return call_layer(self, paths.labels_of(self)[position], self[position], x, kwargs)

    def _empty(self) -> "Switch":
        return Switch()

    def _call_traced(self, x: PyTree, index: jax.Array, kwargs: Keywords) -> PyTree:
        branches = {
            label: functools.partial(call_layer, self, label, layer, x, kwargs)
            for label, layer in zip(paths.labels_of(self), self, strict=True)
        }
        return switch(index, branches, reach=(list(self), x, kwargs))
