"""Where PyTorch keeps hooks, and which operations write. It can add and remove a hook, but not list them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import torch
from torch.utils._python_dispatch import TorchDispatchMode

# Hooks by their numbers. PyTorch reads the very dict, so a change to it takes effect.
Hooks = dict[int, Callable[..., Any]]

_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


def module_hooks(module: torch.nn.Module) -> list[Hooks]:
    """The hooks around the module's own forward and backward pass."""
    return [getattr(module, table) for table in _TABLES]


def global_hooks() -> list[Hooks]:
    """The hooks around every module, from `register_module_forward_hook` and the like."""
    return [getattr(torch.nn.modules.module, f"_global{table}") for table in _TABLES]


def gradient_hooks(tensor: torch.Tensor) -> Hooks:
    """The hooks from `register_hook`."""
    return tensor._backward_hooks or {}


def has_accumulation_hook(parameter: torch.Tensor) -> bool:
    """Whether there is a hook from `register_post_accumulate_grad_hook`."""
    return bool(parameter._post_accumulate_grad_hooks)


class BeforeWrites(TorchDispatchMode):
    """A context in which `notify` gets each tensor that an operation is about to write to."""

    def __init__(self, notify: Callable[[torch.Tensor], None]):
        super().__init__()
        self._notify = notify

    def __torch_dispatch__(
        self,
        func: Any,
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        for position, argument in enumerate(func._schema.arguments):
            if argument.alias_info is None or not argument.alias_info.is_write:
                continue
            value = args[position] if position < len(args) else kwargs.get(argument.name)
            for tensor in jax.tree.leaves(value):
                self._notify(tensor)
        return func(*args, **kwargs)
