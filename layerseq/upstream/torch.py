"""Where PyTorch keeps hooks. It can add and remove one, but has no way to list them."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch

# Hooks by their numbers. PyTorch reads the very dict, so a change to it takes effect.
Hooks = dict[int, Callable[..., Any]]


def module_hooks(module: "torch.nn.Module") -> list[Hooks]:
    """The hooks around the module's own forward and backward pass."""
    names = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
    return [getattr(module, name) for name in names]


def gradient_hooks(parameter: "torch.Tensor") -> Hooks:
    """The hooks from `register_hook`."""
    return parameter._backward_hooks or {}


def has_accumulation_hook(parameter: "torch.Tensor") -> bool:
    """Whether there is a hook from `register_post_accumulate_grad_hook`."""
    return bool(parameter._post_accumulate_grad_hooks)
