"""Makes a layer whose running statistics are frozen use them, and leave them as they are.

Flax has no hook for this: `train()` on any parent sets `use_running_average`, and a caller may override that
with a keyword. So the layer's class gets a guard on the attribute and one on the keyword. Both read only the
frozen flags of the layer's `nnx.BatchStat`s, and do nothing to any other layer. The object keeps its class
and its stored mode, so copies, transforms and files need to know nothing.

The second guard also lets `fit` see the input of a BatchNorm, since Flax takes a variance of one value
silently.
"""

import contextvars
import functools
import inspect
import math
from collections.abc import Callable, Mapping
from types import FunctionType
from typing import Any, TypeVar

import numpy as np
from flax import nnx

from layerseq.upstream.signals import while_set

Result = TypeVar("Result")

FROZEN = "frozen"
_FLAG = "use_running_average"
# The arguments that override the mode, and the value of each that keeps the statistics.
_OVERRIDES = {_FLAG: True, "update_stats": False}
_IS_GUARD = "_layerseq_keeps_statistics"
_NO_DEFAULT = object()
_Refusal = Callable[[nnx.Module, tuple[int, ...]], None]
_ON_SINGLE_VALUES: contextvars.ContextVar[_Refusal | None] = contextvars.ContextVar("refusal", default=None)


def has_frozen_statistics(layer: object) -> bool:
    """Whether a layer has running statistics of its own, and all of them are frozen."""
    values: list[object] = []
    for value in vars(layer).values():
        if isinstance(value, dict | nnx.Dict):  # As in SpectralNorm.
            values.extend(value.values())
        elif isinstance(value, list | tuple | nnx.List):
            values.extend(value)
        else:
            values.append(value)
    statistics = [value for value in values if isinstance(value, nnx.BatchStat)]
    return bool(statistics) and all(value.get_metadata(FROZEN, False) is True for value in statistics)


def keep_if_frozen(node: object) -> None:
    """Guards the class of a layer that has frozen statistics."""
    if isinstance(node, nnx.Module) and has_frozen_statistics(node):
        _guard(type(node), has_flag=_FLAG in vars(node))


class _Flag:
    """`use_running_average`, which reads True while the statistics are frozen."""

    def __init__(self, default: object):
        self._default = default

    def __get__(self, layer: object, owner: type | None = None) -> object:
        stored = self._default
        if layer is not None:
            stored = vars(layer).get(_FLAG, stored)
        if stored is _NO_DEFAULT:
            raise AttributeError(_FLAG)
        if layer is not None and has_frozen_statistics(layer):
            return True
        return stored

    def __set__(self, layer: object, value: object) -> None:
        vars(layer)[_FLAG] = value

    def __delete__(self, layer: object) -> None:
        del vars(layer)[_FLAG]


def _guard(cls: Any, has_flag: bool) -> None:
    default = inspect.getattr_static(cls, _FLAG, _NO_DEFAULT)
    if has_flag and not inspect.isdatadescriptor(default):
        setattr(cls, _FLAG, _Flag(default))
    call = cls.__call__
    if not isinstance(call, FunctionType) or hasattr(call, _IS_GUARD):
        return
    if not _OVERRIDES.keys().isdisjoint(inspect.signature(call).parameters):
        cls.__call__ = _guarded(call)


def _guarded(call: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(call)
    forced = {name: value for name, value in _OVERRIDES.items() if name in signature.parameters}

    @functools.wraps(call)
    def guarded(layer: object, /, *args: Any, **kwargs: Any) -> Any:
        if not has_frozen_statistics(layer):
            refuse = _ON_SINGLE_VALUES.get()
            if refuse and isinstance(layer, nnx.BatchNorm):
                _check_values(layer, signature.bind(layer, *args, **kwargs).arguments, refuse)
            return call(layer, *args, **kwargs)
        bound = signature.bind(layer, *args, **kwargs)
        bound.arguments.update(forced)
        return call(*bound.args, **bound.kwargs)

    setattr(guarded, _IS_GUARD, True)
    return guarded


def on_single_values(refuse: _Refusal, function: Callable[[], Result]) -> Result:
    """`function()`. `refuse` gets each BatchNorm that is to take a variance of one value, and that shape."""
    return while_set(_ON_SINGLE_VALUES, refuse, function)


def _check_values(layer: nnx.BatchNorm, arguments: Mapping[str, Any], refuse: _Refusal) -> None:
    uses_averages = arguments.get(_FLAG)
    if uses_averages is None:
        uses_averages = layer.use_running_average
    # With an `axis_name`, other devices or rows of a vmap add their values.
    if uses_averages or layer.axis_name is not None or "x" not in arguments:
        return
    shape = np.shape(arguments["x"])
    if math.prod(shape) == layer.num_features:
        refuse(layer, shape)


# At import, since a frozen layer may also come from a pickle, which we do not see.
_guard(nnx.BatchNorm, has_flag=True)
_guard(nnx.SpectralNorm, has_flag=True)
