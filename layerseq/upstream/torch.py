"""Where PyTorch keeps hooks. It can add and remove one, but has no way to list them."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch

# Hooks by their numbers. PyTorch reads the very dict, so a change to it takes effect.
Hooks = dict[int, Callable[..., Any]]

_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


def module_hooks(module: "torch.nn.Module") -> list[Hooks]:
    """The hooks around the module's own forward and backward pass."""
    return [getattr(module, table) for table in _TABLES]


def global_hooks() -> list[Hooks]:
    """The hooks around every module, from `register_module_forward_hook` and the like."""
    from torch.nn.modules import module  # PyTorch is an extra.

    return [getattr(module, f"_global{table}") for table in _TABLES]


def gradient_hooks(parameter: "torch.Tensor") -> Hooks:
    """The hooks from `register_hook`."""
    return parameter._backward_hooks or {}


def has_accumulation_hook(parameter: "torch.Tensor") -> bool:
    """Whether there is a hook from `register_post_accumulate_grad_hook`."""
    return bool(parameter._post_accumulate_grad_hooks)
