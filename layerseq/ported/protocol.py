"""A PyTorch module, as seen by code that must work without PyTorch."""

import sys
from collections.abc import Mapping
from typing import Any, Protocol, TypeGuard


class TorchModule(Protocol):
    """A `torch.nn.Module`."""

    def state_dict(self, *, keep_vars: bool = ...) -> Mapping[str, Any]: ...


def is_torch_module(value: object) -> TypeGuard[TorchModule]:
    """Whether `value` is a `torch.nn.Module`. There is none until someone has imported PyTorch."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.nn.Module)
