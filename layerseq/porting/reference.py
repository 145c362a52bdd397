"""Runs a PyTorch module in eval mode, and records what goes in and out of its layers.

A port is compared with these records layer by layer, so that an error can name the first layer that differs.
"""

import contextlib
import copy
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import torch
from torch import nn

from layerseq import paths
from layerseq.arrays import PyTree
from layerseq.paths import Keywords
from layerseq.porting.builders import dtype_of
from layerseq.training.data.conversion import map_leaves

FAILS_ITSELF = "The PyTorch module itself fails on this input, in eval mode."


class ModuleCall(NamedTuple):
    """One call of a module, with NumPy arrays in place of its tensors."""

    inputs: PyTree
    output: PyTree


class CallRecord:
    """The calls of one module, at whichever of its paths."""

    def __init__(self, module: nn.Module):
        self.module = module
        self.calls: list[ModuleCall] = []
        self._open: list[PyTree] = []

    def enter(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        self._open.append(_in_numpy(args))

    def leave(self, module: nn.Module, args: tuple[Any, ...], output: PyTree) -> None:
        self.calls.append(ModuleCall(self._open.pop(), _in_numpy(output)))


def children_of(module: nn.Module) -> list[tuple[paths.Label, nn.Module]]:
    """The modules directly in `module`, a repeated one at each place.

    In a Sequential, a number stands for the position: a slice keeps the numbers that its layers had before.
    """
    # `named_children` would leave out the repeats.
    named = [(name, child) for name, child in module.named_modules(remove_duplicate=False) if name]
    children: list[tuple[paths.Label, nn.Module]] = []
    for name, child in named:
        if "." in name:
            continue
        is_numbered = isinstance(module, nn.Sequential) and name.isdecimal()
        children.append((len(children) if is_numbered else name, child))
    return children


def by_path(module: nn.Module, parts: paths.Parts = ()) -> Iterator[tuple[str, nn.Module]]:
    """`module` and each module in it, a repeated one at each place."""
    yield paths.join(parts), module
    for label, child in children_of(module):
        yield from by_path(child, (*parts, label))


def place_of(module: nn.Module, path: str) -> str:
    """How an error names a module."""
    place = f"'{path}'" if path else "the module"
    return f"{place} ({type(module).__name__})"


def float_dtypes(module: nn.Module) -> list[np.dtype]:
    """The dtype of each of the module's real weights and statistics, or float32 if it has none."""
    # The matrices come first: a norm may be wider than its input.
    tensors = sorted([*module.parameters(), *module.buffers()], key=lambda tensor: tensor.ndim < 2)
    dtypes = [dtype_of(tensor) for tensor in tensors if tensor.is_floating_point()]
    return dtypes or [np.dtype(np.float32)]


def record(
    module: nn.Module, args: tuple[Any, ...], kwargs: Keywords, wanted: Collection[str]
) -> dict[str, CallRecord]:
    """Calls `module` on NumPy arrays. Gives the records at the wanted paths, and its own at the empty one."""
    if any(tensor.device.type != "cpu" for tensor in module.parameters()):
        module = copy.deepcopy(module).cpu()  # A GPU convolves float32 with 10 bits.
    by_module: dict[int, CallRecord] = {}
    records = {"": CallRecord(module)}
    for path, layer in by_path(module):
        if path and path in wanted and not isinstance(layer, torch.jit.ScriptModule):  # Those take no hooks.
            records[path] = by_module.setdefault(id(layer), CallRecord(layer))
    with contextlib.ExitStack() as hooks, evaluating(module), torch.no_grad():
        for one in by_module.values():
            hooks.enter_context(one.module.register_forward_pre_hook(one.enter))
            hooks.enter_context(one.module.register_forward_hook(one.leave))
        tensors, keywords = map_leaves(_in_torch, (args, kwargs))
        try:
            output = module(*tensors, **keywords)
        except Exception as error:  # The user's module may raise anything. It only gains a note.
            error.add_note(FAILS_ITSELF)
            raise
    records[""].calls.append(ModuleCall(args, _in_numpy(output)))
    return records


@contextlib.contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Puts `module` in eval mode, and then each layer back in its own. The generator is put back too."""
    modes = [(layer, layer.training) for layer in module.modules()]
    try:
        module.eval()
        with torch.random.fork_rng(devices=[]):  # A hook may draw noise.
            yield
    finally:
        for layer, training in modes:
            layer.training = training


def _in_torch(value: object) -> object:
    return as_tensor(value) if isinstance(value, np.ndarray) else value


def as_tensor(value: np.ndarray) -> torch.Tensor:
    """A copy on the CPU."""
    if value.dtype == jnp.bfloat16:
        return torch.tensor(value.astype(np.float32), dtype=torch.bfloat16)
    if value.dtype.kind in "iu":  # PyTorch indexes with nothing narrower than 32 bits.
        value = value.astype(np.int64)
    return torch.from_numpy(np.array(value, order="C"))


def _in_numpy(value: Any) -> PyTree:
    """A copy, since a later layer may work in place. Whatever is no tensor becomes None."""
    if isinstance(value, Mapping):
        return {key: _in_numpy(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_in_numpy(item) for item in value]
    if not isinstance(value, torch.Tensor):
        return None
    if value.dtype == torch.bfloat16:
        return value.float().numpy().astype(jnp.bfloat16)
    return value.numpy(force=True).copy()
