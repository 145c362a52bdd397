"""Turns PyTorch's standard modules and lone tensors into layers, with weights, ties and frozen flags."""

import inspect
from collections.abc import Callable
from typing import NoReturn

import jax
import jax.numpy as jnp
import torch
from flax import nnx
from torch import nn

from layerseq import paths
from layerseq.addressing import casts
from layerseq.addressing.torch_layout import rule_for, unchanged
from layerseq.arrays import Array
from layerseq.autodiff.parameters import freeze
from layerseq.containers.sequential import Sequential
from layerseq.errors import BadValueError, LayerseqError
from layerseq.generators import mark_unseeded
from layerseq.paths import Layer
from layerseq.ported.operators import Constant
from layerseq.porting import builders
from layerseq.porting.reference import place_of
from layerseq.training.data.conversion import as_array, narrowed

BY_HAND = (
    "To port it by hand, write it as an NNX module with the same attribute names, take its weights with "
    'ls.assign(model, module, layout="torch"), and compare the two with testing.check_port(model, module, x).'
)


def add_dropout_streams(model: Sequential, rngs: nnx.Rngs | None) -> None:
    """Gives each dropout a random stream. With a fixed seed, two ports would drop the same units."""
    has_seed = rngs is not None
    for _, layer in paths.walk(model):
        if not isinstance(layer, nnx.Dropout):
            continue
        if rngs is None:
            rngs = nnx.Rngs(int(torch.randint(2**31 - 1, (), device="cpu")))
        stream = rngs[layer.rng_collection].fork()
        layer.rngs = nnx.data(stream)
        if not has_seed:
            mark_unseeded(stream.key)


def standard_class(module: nn.Module) -> type | None:
    """The class of `torch.nn` that `module` behaves as. A subclass does if it keeps its `forward`."""
    for cls in type(module).__mro__:
        if cls in builders.BUILDERS:
            is_kept = inspect.getattr_static(module, "forward") is inspect.getattr_static(cls, "forward")
            return cls if is_kept else None
    return None


def refuse(module: nn.Module, path: str, fault: str, kind: type[LayerseqError] = BadValueError) -> NoReturn:
    """Raises an error that begins with the module's path and class."""
    raise kind(f"{place_of(module, path)} {fault}") from None


class Conversion:
    """Gives each module one layer, and each tensor one Variable, however often they occur."""

    def __init__(self, root: nn.Module):
        self._layers: dict[nn.Module, Layer] = {}
        self._variables: dict[int, tuple[nnx.Variable[jax.Array], Callable[[Array], Array]]] = {}
        self._tensors: list[torch.Tensor] = []  # kept alive, so that no other gets the id of one
        self._first_paths: dict[int, str] = {}  # by the address of a tensor's memory
        # Found now, since a recording replaces each `forward` and each mode.
        self.modes = {module: module.training for module in root.modules()}
        self.classes = {module: cls for module in root.modules() if (cls := standard_class(module))}
        embeddings = [module for module in root.modules() if isinstance(module, nn.Embedding)]
        self._embedding_weights = {id(embedding.weight) for embedding in embeddings}

    def layer_for(self, module: nn.Module, path: str) -> Layer:
        """That of a standard module."""
        if module not in self._layers:
            present, module.training = module.training, self.modes.get(module, module.training)
            try:
                self._layers[module] = self._build(module, path)
            finally:
                module.training = present
        return self._layers[module]

    def constant_for(self, tensor: torch.Tensor, module: nn.Module, path: str) -> Layer:
        """That of a tensor which the `forward` of `module` uses by itself. Ask after those of all layers."""
        if id(tensor) not in self._variables:
            _require_values([tensor], module, path)
            self._require_own_memory(tensor, module, path)
            is_parameter = isinstance(tensor, nn.Parameter) or tensor.requires_grad
            array = jnp.array(narrowed(as_array(tensor, f"'{path}'"), f"'{path}'"))
            self._add(tensor, nnx.Param(array) if is_parameter else nnx.Variable(array), unchanged)
        variable, arrange = self._variables[id(tensor)]
        if arrange is not unchanged and not variable.ndim == tensor.ndim == 2:
            refuse(module, path, f"shares a weight with a layer that orders its axes otherwise. {BY_HAND}")
        return Constant(variable, is_transposed=arrange is not unchanged)

    def _add(
        self, tensor: torch.Tensor, variable: nnx.Variable[jax.Array], arrange: Callable[[Array], Array]
    ) -> None:
        # In PyTorch, a frozen norm still updates its statistics. So only Params are frozen here.
        if isinstance(variable, nnx.Param) and not tensor.requires_grad:
            freeze(variable)
        self._variables[id(tensor)] = variable, arrange
        self._tensors.append(tensor)

    def _build(self, module: nn.Module, path: str) -> Layer:
        cls = self.classes.get(module) or standard_class(module)
        assert cls is not None
        _require_only_own_parameters(module, path)
        _require_values([*module.parameters(), *module.buffers()], module, path)
        try:
            if isinstance(module, nn.Linear) and id(module.weight) in self._embedding_weights:
                layer = builders.unembed(module)
            else:
                layer = builders.BUILDERS[cls](module)
        except builders.SettingError as error:
            refuse(module, path, f"{error}. {BY_HAND}")
        if isinstance(layer, nnx.Module):
            self._fill(layer, module, path)
        return layer

    def _fill(self, layer: nnx.Module, module: nn.Module, path: str) -> None:
        for label, variable in paths.children(layer):
            if not isinstance(variable, nnx.Variable):
                continue
            rule = rule_for(layer, str(label))
            tensor = getattr(module, rule.names[0])
            if id(tensor) in self._variables:
                shared, arrange = self._variables[id(tensor)]
                if arrange is not rule.arrange:
                    refuse(
                        module,
                        path,
                        f"shares a weight with a layer that orders its axes otherwise. {BY_HAND}",
                    )
                setattr(layer, str(label), shared)
                continue
            self._require_own_memory(tensor, module, path)
            array = rule.arrange(as_array(tensor, f"'{path}'"))
            variable.set_raw_value(casts.converted(array, variable.get_raw_value()))
            self._add(tensor, variable, rule.arrange)

    def _require_own_memory(self, tensor: torch.Tensor, module: nn.Module, path: str) -> None:
        """Two parameters in one memory move together in PyTorch, each by an optimizer state of its own."""
        if not tensor.requires_grad or not tensor.numel():
            return
        first_path = self._first_paths.setdefault(tensor.data_ptr(), path)
        if first_path != path:
            refuse(
                module,
                path,
                f"has a parameter of its own in the memory of one of '{first_path}'. "
                "To tie them, assign the parameter itself, as in `b.weight = a.weight`; "
                "to part them, clone it.",
            )


def _require_only_own_parameters(module: nn.Module, path: str) -> None:
    others = [name for name, _ in module.named_parameters() if name not in ("weight", "bias")]
    if others:
        refuse(
            module,
            path,
            f"has the further parameter '{others[0]}', as weight_norm, spectral_norm and pruning add. If it "
            "need not train that way, remove it with torch.nn.utils.parametrize.remove_parametrizations or "
            f"the like. {BY_HAND}",
        )


def _require_values(tensors: list[torch.Tensor], module: nn.Module, path: str) -> None:
    for tensor in tensors:
        if nn.parameter.is_lazy(tensor) or tensor.is_meta:
            refuse(module, path, "has no weights yet. Load them, or call a lazy module once.")
        if not tensor.is_floating_point() and not tensor.is_complex():
            continue
        dtype = builders.dtype_of(tensor)
        if jax.dtypes.canonicalize_dtype(dtype) != dtype:
            refuse(
                module,
                path,
                f"has {dtype} weights, which JAX would round. Pass module.float(), or call "
                'jax.config.update("jax_enable_x64", True) first.',
            )
