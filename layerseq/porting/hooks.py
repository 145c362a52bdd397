"""Refuses a module whose hooks change how it trains. A port has no hooks, so it would train otherwise.

A hook that only looks is let through. Each is watched as it runs. A write through NumPy, or a hook on a
`grad_fn`, escapes the watch, so the output and the gradients are also compared with those without hooks.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from layerseq.errors import BadValueError
from layerseq.porting import reference
from layerseq.porting.hook_calls import HookError, Snapshot, watch
from layerseq.upstream.torch import Hooks, global_hooks, gradient_hooks, has_accumulation_hook, module_hooks

# The size of the gradient at the output: large, to bring out a hook that clips, but within float16.
_SIZE = 256.0
# A GPU may add in another order on each run.
_TOLERANCE = 1e-4
_WAY_ON = (
    "The port would train without it. Remove it, with `remove()` on the handle that PyTorch gave you. "
    "If it is needed, do the same in a layer, in your loss or in an Optax transformation."
)


class _Hooked(NamedTuple):
    """A module or a parameter that has hooks."""

    name: str
    hooks: Hooks


class _Pass(NamedTuple):
    """What a forward and a backward pass give."""

    output: torch.Tensor
    gradients: list[torch.Tensor]


def require_harmless(module: nn.Module, x: np.ndarray) -> None:
    """Raises a `BadValueError` that names a hook which does more than look, in a pass on `x`."""
    hooked = list(_hooked_in(module))
    if not hooked:
        return
    try:
        for training in (False, True):
            with _showing_mode(module, training):
                _require_same_pass(module, x, hooked)
    except HookError as error:
        raise BadValueError(f"{error}. {_WAY_ON}") from error.__cause__


def removed(module: nn.Module) -> contextlib.AbstractContextManager[object]:
    """A context in which no hook acts on `module`."""
    return _without(list(_hooked_in(module)))


def _require_same_pass(module: nn.Module, x: np.ndarray, hooked: Sequence[_Hooked]) -> None:
    try:
        with _without(hooked):
            plain = _run(module, x)
    except Exception:  # PyTorch cannot train this module, as with weights made in inference mode.
        with _watching(module, hooked):
            _try_forward(module, x)
        return
    with _watching(module, hooked):
        change = _change(module, x, plain)
    if change is None:
        return
    # One more hook acts in each round, so the last round would be the call above.
    for count, suspect in enumerate(hooked[:-1], start=1):
        with _watching(module, hooked[:count]), _without(hooked[count:]):
            if _change(module, x, plain) is not None:
                raise HookError(f"{suspect.name} has a hook that {change}")
    raise HookError(f"{hooked[-1].name} has a hook that {change}")


def _try_forward(module: nn.Module, x: np.ndarray) -> None:
    try:
        with torch.no_grad():
            module(_tensor_for(module, x))
    except HookError:
        raise
    except Exception:
        return  # The module itself fails on `x`, which the comparison of the layers reports.


def _hooked_in(module: nn.Module) -> Iterator[_Hooked]:
    for hooks in global_hooks():
        if hooks:
            yield _Hooked("torch.nn, for all modules,", hooks)
    seen: set[int] = set()
    for path, layer in reference.by_path(module):
        place = f"'{path}'" if path else "the module"
        place += f" ({type(layer).__name__})"
        found = [_Hooked(place, hooks) for hooks in module_hooks(layer)]
        for label, parameter in layer.named_parameters(recurse=False):
            if not parameter.requires_grad:
                continue
            name = f"the {label} of {place}"
            if has_accumulation_hook(parameter):  # It is not tried, since it may well update the weights.
                raise BadValueError(f"{name} has a hook that runs on its accumulated gradient. {_WAY_ON}")
            found.append(_Hooked(name, gradient_hooks(parameter)))
        for one in found:
            if one.hooks and id(one.hooks) not in seen:
                seen.add(id(one.hooks))
                yield one


@contextlib.contextmanager
def _without(hooked: Sequence[_Hooked]) -> Iterator[list[Hooks]]:
    """Empties the tables, gives what they held, and puts that back at the end."""
    kept = [dict(one.hooks) for one in hooked]
    try:
        for one in hooked:
            one.hooks.clear()
        yield kept
    finally:
        for one, hooks in zip(hooked, kept, strict=True):
            one.hooks.clear()
            one.hooks.update(hooks)


@contextlib.contextmanager
def _watching(module: nn.Module, hooked: Sequence[_Hooked]) -> Iterator[None]:
    snapshot = Snapshot(module)
    with _without(hooked) as kept:
        for one, hooks in zip(hooked, kept, strict=True):
            one.hooks.update(hooks)
            watch(one.hooks, one.name, snapshot)
        yield


@contextlib.contextmanager
def _showing_mode(module: nn.Module, training: bool) -> Iterator[None]:
    """Hooks find this mode, but the layers compute in eval mode, so no mask is drawn or statistic moved."""
    layers = {
        layer
        for container in module.modules()
        if isinstance(container, nn.Sequential)
        for layer in container
        if not isinstance(layer, nn.Sequential)
    }
    with reference.evaluating(module), contextlib.ExitStack() as undo:
        for layer in module.modules():
            layer.training = training
        for layer in layers:
            vars(layer)["forward"] = functools.partial(_forward_in_eval_mode, layer)
            undo.callback(delattr, layer, "forward")
        yield


def _forward_in_eval_mode(layer: nn.Module, x: torch.Tensor) -> object:
    with reference.evaluating(layer):
        return type(layer).forward(layer, x)


def _change(module: nn.Module, x: np.ndarray, plain: _Pass) -> str | None:
    """What the hooks that are active do to a pass, if anything."""
    try:
        actual = _run(module, x)
    except HookError:
        raise
    except Exception as error:
        return f"fails when a gradient is taken ({type(error).__name__}: {error})"
    if not _is_close(actual.output, plain.output):
        return "changes the output"
    if not all(map(_is_close, actual.gradients, plain.gradients)):
        return "changes the gradients"
    return None


def _is_close(actual: torch.Tensor, expected: torch.Tensor) -> bool:
    if actual.shape != expected.shape or actual.dtype != expected.dtype:
        return False
    size = float(expected.nan_to_num(0, 0, 0).abs().max()) if expected.numel() else 0
    return torch.allclose(actual, expected, rtol=0, atol=_TOLERANCE * size, equal_nan=True)


def _run(module: nn.Module, x: np.ndarray) -> _Pass:
    """The gradients are those of the trainable parameters and of the input. No `.grad` is written."""
    with torch.inference_mode(False), torch.enable_grad():
        tensor = _tensor_for(module, x)
        tensor.requires_grad_(tensor.is_floating_point())
        sources = [source for source in (tensor, *module.parameters()) if source.requires_grad]
        output = module(tensor.clone())  # The first layer may work in place.
        if not output.requires_grad:
            return _Pass(output, [torch.zeros_like(source) for source in sources])
        noise = torch.randn(output.shape, generator=torch.Generator().manual_seed(0), device="cpu")
        gradients = torch.autograd.grad(output, sources, (_SIZE * noise).to(output), materialize_grads=True)
    return _Pass(output.detach(), [gradient.to_dense() for gradient in gradients])


def _tensor_for(module: nn.Module, x: np.ndarray) -> torch.Tensor:
    tensor = reference.as_tensor(x)
    for parameter in module.parameters():
        tensor = tensor.to(parameter.device)
    return tensor
