"""Turns a tree of PyTorch's modules into layers, with its names, weights, ties and frozen flags."""

import inspect
from collections.abc import Callable
from typing import NoReturn

import jax
import torch
from flax import nnx
from torch import nn

from layerseq import paths
from layerseq.addressing import casts
from layerseq.addressing.torch_layout import rule_for
from layerseq.arrays import Array
from layerseq.autodiff.parameters import freeze
from layerseq.containers.sequential import Sequential
from layerseq.errors import BadTypeError, BadValueError, LayerseqError
from layerseq.generators import mark_unseeded
from layerseq.paths import Layer
from layerseq.porting import builders
from layerseq.porting.reference import children_of
from layerseq.training.data.conversion import as_array

_BY_HAND = (
    "To port it by hand, write it as an NNX module with the same attribute names, take its weights with "
    'ls.assign(model, module, layout="torch"), and compare the two with testing.check_port(model, module, x).'
)


def converted(module: nn.Module) -> tuple[Sequential, nn.Module]:
    """The layers of `module`, whose dropouts have no random streams yet, and the module that they stand for.

    A lone layer is put in a Sequential, on both sides.
    """
    layer = _Conversion(module).layer_for(module, ())
    if isinstance(layer, Sequential):
        return layer, module
    return Sequential(layer), nn.Sequential(module)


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


def _unknown(module: nn.Module) -> str:
    """The message for a module whose class cannot be ported."""
    fault = "is not among the layers that from_torch knows."
    children = children_of(module)
    if len(children) == 1 and isinstance(children[0][1], nn.Sequential):  # As with DataParallel.
        fault += f" If it only wraps its Sequential '{children[0][0]}', pass that in its place."
    return f"{fault} {_BY_HAND}"


def _standard_class(module: nn.Module) -> type | None:
    """The class of `torch.nn` that `module` behaves as. A subclass does if it keeps its `forward`."""
    for cls in type(module).__mro__:
        if cls is nn.Sequential or cls in builders.BUILDERS:
            is_kept = inspect.getattr_static(module, "forward") is inspect.getattr_static(cls, "forward")
            return cls if is_kept else None
    return None


def _refuse(
    module: nn.Module, parts: paths.Parts, fault: str, kind: type[LayerseqError] = BadValueError
) -> NoReturn:
    place = f"'{paths.join(parts)}'" if parts else "the module"
    raise kind(f"{place} ({type(module).__name__}) {fault}") from None


class _Conversion:
    """Gives each module one layer, and each tensor one Variable, however often they occur."""

    def __init__(self, root: nn.Module):
        self._layers: dict[int, Layer] = {}
        self._variables: dict[int, tuple[nnx.Variable[jax.Array], Callable[[Array], Array]]] = {}
        self._first_paths: dict[int, paths.Parts] = {}  # by the address of a tensor's memory
        embeddings = [module for module in root.modules() if isinstance(module, nn.Embedding)]
        self._embedding_weights = {id(embedding.weight) for embedding in embeddings}

    def layer_for(self, module: nn.Module, parts: paths.Parts) -> Layer:
        if id(module) not in self._layers:
            self._layers[id(module)] = self._build(module, parts)
        return self._layers[id(module)]

    def _build(self, module: nn.Module, parts: paths.Parts) -> Layer:
        cls = _standard_class(module)
        if cls is None:
            _refuse(module, parts, _unknown(module), BadTypeError)
        if cls is nn.Sequential:
            _require_only(set(), module, parts, recurse=False)
            return self._sequential(module, parts)
        _require_only({"weight", "bias"}, module, parts)
        _require_values(module, parts)
        try:
            if isinstance(module, nn.Linear) and id(module.weight) in self._embedding_weights:
                layer = builders.unembed(module)
            else:
                layer = builders.BUILDERS[cls](module)
        except builders.SettingError as error:
            _refuse(module, parts, f"{error}. {_BY_HAND}")
        if isinstance(layer, nnx.Module):
            self._fill(layer, module, parts)
        return layer

    def _sequential(self, module: nn.Module, parts: paths.Parts) -> Sequential:
        container = Sequential()
        for label, child in children_of(module):
            if "/" in str(label):
                _refuse(
                    child, (*parts, label), "has a slash in its name, which separates paths here. Rename it."
                )
            name = label if isinstance(label, str) else None
            container.append(self.layer_for(child, (*parts, label)), name=name)
        return container

    def _fill(self, layer: nnx.Module, module: nn.Module, parts: paths.Parts) -> None:
        for label, variable in paths.children(layer):
            if not isinstance(variable, nnx.Variable):
                continue
            rule = rule_for(layer, str(label))
            tensor = getattr(module, rule.names[0])
            if id(tensor) in self._variables:
                shared, arrange = self._variables[id(tensor)]
                if arrange is not rule.arrange:
                    _refuse(
                        module,
                        parts,
                        f"shares a weight with a layer that orders its axes otherwise. {_BY_HAND}",
                    )
                setattr(layer, str(label), shared)
                continue
            self._require_own_memory(tensor, module, parts)
            array = rule.arrange(as_array(tensor, f"'{paths.join(parts)}'"))
            variable.set_raw_value(casts.converted(array, variable.get_raw_value()))
            # In PyTorch, a frozen norm still updates its statistics. So only Params are frozen here.
            if isinstance(variable, nnx.Param) and not tensor.requires_grad:
                freeze(variable)
            self._variables[id(tensor)] = variable, rule.arrange

    def _require_own_memory(self, tensor: torch.Tensor, module: nn.Module, parts: paths.Parts) -> None:
        """Two parameters in one memory move together in PyTorch, each by an optimizer state of its own."""
        if not tensor.requires_grad or not tensor.numel():
            return
        first_path = self._first_paths.setdefault(tensor.data_ptr(), parts)
        if first_path != parts:
            _refuse(
                module,
                parts,
                f"has a parameter of its own in the memory of one of '{paths.join(first_path)}'. "
                "To tie them, assign the parameter itself, as in `b.weight = a.weight`; "
                "to part them, clone it.",
            )


def _require_only(known: set[str], module: nn.Module, parts: paths.Parts, recurse: bool = True) -> None:
    others = [name for name, _ in module.named_parameters(recurse=recurse) if name not in known]
    if others:
        _refuse(
            module,
            parts,
            f"has the further parameter '{others[0]}', as weight_norm, spectral_norm and pruning add. If it "
            "need not train that way, remove it with torch.nn.utils.parametrize.remove_parametrizations or "
            f"the like. {_BY_HAND}",
        )


def _require_values(module: nn.Module, parts: paths.Parts) -> None:
    for tensor in (*module.parameters(), *module.buffers()):
        if nn.parameter.is_lazy(tensor) or tensor.is_meta:
            _refuse(module, parts, "has no weights yet. Load them, or call a lazy module once.")
        if not tensor.is_floating_point() and not tensor.is_complex():
            continue
        dtype = builders.dtype_of(tensor)
        if jax.dtypes.canonicalize_dtype(dtype) != dtype:
            _refuse(
                module,
                parts,
                f"has {dtype} weights, which JAX would round. Pass module.float(), or call "
                'jax.config.update("jax_enable_x64", True) first.',
            )
