"""Runs a user's hook, and stops it when it does more than look.

Values cannot show that alone: a mask may spare the rows that the example uses, and a decay may be tiny.
"""

from collections.abc import Callable
from typing import Any

import jax
import torch
from torch import nn

from layerseq.upstream.torch import BeforeWrites, Hooks, gradient_hooks

_TENSORS = ("weight", "bias", "running_mean", "running_var")


class HookError(Exception):
    """A hook does more than look. The message names its owner, and what it does."""


class Snapshot:
    """The modes, settings and tensors that a module's layers compute with."""

    def __init__(self, module: nn.Module):
        self._attributes = [
            (layer, name, getattr(layer, name))
            for layer in module.modules()
            for name in ("training", *getattr(layer, "__constants__", ()), *_TENSORS)
            if hasattr(layer, name)
        ]
        tensors = [value for _, _, value in self._attributes if isinstance(value, torch.Tensor)]
        self._tensors = [(tensor, tensor.data, tensor.requires_grad) for tensor in tensors]
        self.memories = {_memory_of(tensor) for tensor in tensors}

    def restore(self) -> list[str]:
        """Undoes all assignments since, and gives the names of the attributes."""
        assigned = []
        for layer, name, value in self._attributes:
            if getattr(layer, name) is not value:
                setattr(layer, name, value)
                assigned.append(name)
        for tensor, data, requires_grad in self._tensors:
            if tensor.data_ptr() != data.data_ptr():
                tensor.data = data
                assigned.append("data")
            if tensor.requires_grad != requires_grad:
                tensor.requires_grad = requires_grad
                assigned.append("requires_grad")
        return assigned


def watch(hooks: Hooks, owner: str, snapshot: Snapshot) -> None:
    """Replaces each hook by one that raises a `HookError` where that one would change something."""
    for number, hook in hooks.items():
        if not isinstance(hook, _Watched):
            hooks[number] = _Watched(hook, owner, snapshot)


class _Watched:
    def __init__(self, hook: Callable[..., Any], owner: str, snapshot: Snapshot):
        self._hook = hook
        self._owner = owner
        self._snapshot = snapshot

    def __call__(self, *args: object) -> object:
        given = _tensors_in(args)
        memories = self._snapshot.memories | set(map(_memory_of, given))

        def require_own(written: torch.Tensor) -> None:
            if written.numel() and _memory_of(written) in memories:
                raise self._error("writes in place to a weight, an activation or a gradient")

        try:
            with BeforeWrites(require_own):
                result = self._hook(*args)
        except HookError:
            raise
        except Exception as error:
            raise self._error(f"fails on x with a made-up gradient ({error!r})") from error
        finally:
            assigned = self._snapshot.restore()
        if assigned:
            raise self._error(f"sets `{assigned[0]}`")
        if not set(map(id, _tensors_in(result))) <= set(map(id, given)):
            raise self._error("returns a new tensor in place of the one that it gets")
        for tensor in given:  # A forward hook may have hooked its gradient.
            watch(gradient_hooks(tensor), self._owner, self._snapshot)
        return result

    def _error(self, deed: str) -> HookError:
        return HookError(f"{self._owner} has a hook that {deed}")


def _tensors_in(value: object) -> list[torch.Tensor]:
    return [leaf for leaf in jax.tree.leaves(value) if isinstance(leaf, torch.Tensor)]


def _memory_of(tensor: torch.Tensor) -> int:
    """The same for a tensor, its views and its `data`. A sparse one has no single storage."""
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else id(tensor)
