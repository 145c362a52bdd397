"""Where PyTorch keeps hooks. It can add and remove one, but not list them."""

from collections.abc import Callable
from typing import Any

import torch

# Hooks by their numbers. PyTorch reads the very dict, so a change to it takes effect.
Hooks = dict[int, Callable[..., Any]]

_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


def module_hooks(module: torch.nn.Module) -> list[Hooks]:
    """The hooks around the module's own forward and backward pass."""
    return [getattr(module, table) for table in _TABLES]


def global_hooks() -> list[Hooks]:
    """The hooks around every module, from `register_module_forward_hook` and the like."""
    return [getattr(torch.nn.modules.module, f"_global{table}") for table in _TABLES]


def parameter_hooks(parameter: torch.Tensor) -> list[Hooks]:
    """The hooks from `register_hook` and from `register_post_accumulate_grad_hook`."""
    return [parameter._backward_hooks or {}, parameter._post_accumulate_grad_hooks or {}]
