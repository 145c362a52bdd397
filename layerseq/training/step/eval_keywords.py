"""Eval mode for a module that takes its mode as a keyword, as in `__call__(x, train=True)`.

`eval()` only writes attributes, so such a module would go on dropping units in validation.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

from flax import nnx

from layerseq import paths
from layerseq.containers.modes import EVAL_KEYWORDS, TRAIN_FLAGS
from layerseq.errors import UsageError
from layerseq.inspection.taps import Tapped


@contextlib.contextmanager
def with_eval_keywords(model: nnx.Module, *, refuses_train: bool) -> Iterator[nnx.Module]:
    """A stand-in for the model, in which a mode that a call leaves out is eval.

    One loss serves for training and validation. So with `refuses_train`, a `train=True` is taken for a slip.
    """
    hooks = {}
    for visit in paths.visits(model):
        if isinstance(visit.value, nnx.Module) and _has_own_mode(type(visit.value).__call__):
            path = paths.join(visit.parts)
            name = f"'{path}' ({paths.name_of(visit.value)})" if path else "the model"
            hooks[path] = functools.partial(_call_in_eval_mode, name, refuses_train)
    if not hooks:
        yield model
        return
    tapped = Tapped(model, hooks)
    yield tapped.model
    tapped.write_back()


@functools.lru_cache(maxsize=1024)
def _has_own_mode(method: Callable[..., Any]) -> bool:
    """Flax's own layers have none: their keywords default to None, which stands for an attribute."""
    if not inspect.isfunction(method):
        return False
    parameters = inspect.signature(method).parameters.values()
    return any(each.name in EVAL_KEYWORDS and each.default is not None for each in parameters)


def _call_in_eval_mode(
    layer_name: str,
    refuses_train: bool,
    call: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    signature = inspect.signature(call)
    given = signature.bind_partial(*args, **kwargs).arguments
    for name in TRAIN_FLAGS:
        if refuses_train and given.get(name) is True:
            raise UsageError(
                f"{layer_name} is called with {name}=True while it is evaluated, so its dropout would stay "
                f"on. Write the loss as `loss_fn(model, *batch, *, train)` and pass `{name}=train`: it is "
                "True in training and False in validation. A keyword of another name is left alone."
            )
    left_out = {}
    for name in (signature.parameters.keys() & EVAL_KEYWORDS.keys()) - given.keys():
        default = signature.parameters[name].default
        if isinstance(default, bool) or default is inspect.Parameter.empty:
            left_out[name] = EVAL_KEYWORDS[name]
    return call(*args, **kwargs, **left_out)
