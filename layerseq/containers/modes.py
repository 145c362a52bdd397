"""Reads and sets train and eval mode.

Flax has two ways to set it: `train()` and `eval()` write attributes, and `nnx.view` calls each layer's
`set_view`. A user's layer may follow either, so both are handled.
"""

import inspect

from flax import nnx

from layerseq import paths
from layerseq.upstream import functions
from layerseq.upstream.statistics import has_frozen_statistics

MODE_FLAGS = ("deterministic", "use_running_average")
TRAIN_FLAGS = ("train", "training", "is_training")
# The usual keywords for the mode, with their values in eval mode.
EVAL_KEYWORDS = dict.fromkeys(MODE_FLAGS, True) | dict.fromkeys(TRAIN_FLAGS, False)


def set_view(layer: object, evaluating: bool) -> None:
    """Tells a layer its mode as `nnx.view` does, but in place, and not the layers in it."""
    method = getattr(layer, "set_view", None)
    if method is None:
        return
    parameters = inspect.signature(method).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    flags = {name: evaluating for name in MODE_FLAGS if takes_any or name in parameters}
    if flags:
        method(**flags)


def set_mode(model: nnx.Pytree, evaluating: bool) -> None:
    """Puts a model in eval mode or in train mode, in both of Flax's ways."""
    modules = [node for _, node in paths.walk(model) if isinstance(node, nnx.Pytree)]
    if isinstance(model, nnx.Module):
        (model.eval if evaluating else model.train)()
    for module in reversed(modules):  # As in `nnx.view`, a module has the last word on its layers.
        set_view(module, evaluating)


def is_evaluating(layer: object) -> bool | None:
    """Whether a layer itself is in eval mode; None if both modes are the same for it."""
    if not isinstance(layer, nnx.Module):
        return None
    attributes = vars(layer)
    rate = attributes.get("rate", attributes.get("dropout_rate"))
    if isinstance(rate, int | float) and rate == 0:
        return None
    in_eval: dict[str, object] = {name: True for name in MODE_FLAGS if name in attributes}
    in_eval.update(_set_by_own_view(layer))
    if has_frozen_statistics(layer):
        in_eval.pop("use_running_average", None)
    if not in_eval:
        return None
    present = _settings(layer)
    return all(present.get(name) == value for name, value in in_eval.items())


def _set_by_own_view(layer: nnx.Module) -> dict[str, object]:
    """The settings that a user's `set_view` makes differ between the modes, as they are in eval mode."""
    method = getattr(type(layer), "set_view", None)
    if not inspect.isfunction(method) or functions.is_framework(method):
        return {}
    copy = nnx.clone(layer)
    set_view(copy, evaluating=False)
    in_training = _settings(copy)
    set_view(copy, evaluating=True)
    return {name: value for name, value in _settings(copy).items() if in_training.get(name) != value}


def _settings(layer: nnx.Module) -> dict[str, object]:
    return {name: value for name, value in vars(layer).items() if isinstance(value, int | float | str | None)}
