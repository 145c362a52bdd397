"""Flax's layers repeat their shapes in attributes such as `in_features`. An edit must update them."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
from flax import nnx

from layerseq import paths
from layerseq.arrays import Shape
from layerseq.compiler import Graph
from layerseq.containers.layers import NORMS
from layerseq.resizing.example import Attributes, Example, StandIns

ShapeOf = Callable[[Any], Shape]


def is_depthwise(module: object) -> bool:
    """Whether a layer is a convolution with a group for each channel."""
    return isinstance(module, nnx.Conv) and module.feature_group_count == module.in_features > 1


def resized(model: nnx.Module, shapes: Mapping[int, Shape], depthwise: Collection[int]) -> Attributes:
    """The attributes that change if the Variables with these ids get these shapes.

    `depthwise` has the ids of the depthwise convolutions. The caller remembers them, because one that was
    pruned to a single channel looks like an ordinary convolution.
    """

    def new_shape(variable: Any) -> Shape:
        return shapes.get(id(variable), variable.shape)

    found = []
    for _, module in paths.walk(model):
        if not isinstance(module, nnx.Module):
            continue
        old = _sizes(module, np.shape, id(module) in depthwise)
        new = _sizes(module, new_shape, id(module) in depthwise)
        changed = {name: size for name, size in new.items() if size != old[name] and name in vars(module)}
        if changed:
            found.append((module, changed))
    return found


def _sizes(layer: Any, shape: ShapeOf, depthwise: bool) -> dict[str, Any]:
    """Axes are counted from the end, because `nnx.vmap` may have stacked the layer."""
    if isinstance(layer, nnx.Linear):
        return _features(*shape(layer.kernel)[-2:])
    if isinstance(layer, nnx.LoRA):
        inputs, rank = shape(layer.lora_a)[-2:]
        return _features(inputs, shape(layer.lora_b)[-1]) | {"lora_rank": rank}
    if isinstance(layer, nnx.LinearGeneral):
        kernel, outputs = shape(layer.kernel), len(layer.out_features)
        return _features(kernel[:-outputs][-len(layer.in_features) :], kernel[-outputs:])
    if isinstance(layer, nnx.Conv | nnx.ConvTranspose):
        return _convolution(layer, shape(layer.kernel)[-len(layer.kernel_shape) :], depthwise)
    if isinstance(layer, nnx.Einsum):
        sizes = {"kernel_shape": shape(layer.kernel)[-len(layer.kernel_shape) :]}
        if layer.bias_shape is not None:
            sizes["bias_shape"] = shape(layer.bias)[-len(layer.bias_shape) :]
        return sizes
    if isinstance(layer, nnx.Embed):
        return dict(zip(("num_embeddings", "features"), shape(layer.embedding)[-2:], strict=True))
    if isinstance(layer, NORMS):
        arrays = _vectors_of(layer)
        if not arrays:
            return {}
        features = shape(arrays[0])[-1]
        if isinstance(layer, nnx.GroupNorm):  # Its groups are blocks, which keep their size.
            return {"num_features": features, "num_groups": features // layer.group_size}
        return {"num_features": features}
    if isinstance(layer, nnx.MultiHeadAttention):
        return _attention(layer, shape)
    return _cell(layer, shape)


def resized_bare_norms(example: Example, graph: Graph, stand_ins: StandIns) -> Attributes:
    """The new `num_features` of norms without a scale or a bias. Only their inputs show their width."""
    norms = [(parts, node) for parts, node in paths.walk(example.model) if isinstance(node, NORMS)]
    bare = {paths.join(parts): norm for parts, norm in norms if not _vectors_of(norm)}
    if not bare:
        return []
    old, new = example.called_layers(graph), example.called_layers(graph, stand_ins)
    found = []
    for path, norm in bare.items():
        for before, after in zip(old.get(path, ()), new.get(path, ()), strict=True):
            if before != after and before == getattr(norm, "num_features", None):
                found.append((norm, {"num_features": after}))
    return found


def _vectors_of(norm: nnx.Module) -> list[nnx.Variable[Any]]:
    return [child for _, child in paths.children(norm) if isinstance(child, nnx.Variable) and np.shape(child)]


def _features(inputs: int | Shape, outputs: int | Shape) -> dict[str, Any]:
    return {"in_features": inputs, "out_features": outputs}


def _convolution(layer: Any, kernel: Shape, depthwise: bool) -> dict[str, Any]:
    inputs, outputs = kernel[-2:]
    if getattr(layer, "transpose_kernel", False):
        inputs, outputs = outputs, inputs
    groups = getattr(layer, "feature_group_count", 1)
    if depthwise:
        groups = outputs // (layer.out_features // groups)
    return _features(inputs * groups, outputs) | {"kernel_shape": kernel, "feature_group_count": groups}


def _attention(layer: Any, shape: ShapeOf) -> dict[str, Any]:
    if not all(isinstance(part, nnx.LinearGeneral) for part in (layer.query, layer.key, layer.out)):
        return {}
    inputs, heads, depth = shape(layer.query.kernel)[-3:]
    key_inputs, key_heads, _ = shape(layer.key.kernel)[-3:]
    return _features(inputs, shape(layer.out.kernel)[-1]) | {
        "in_kv_features": key_inputs,
        "num_heads": heads,
        "num_kv_heads": key_heads,
        "head_dim": depth,
        "qkv_features": heads * depth,
    }


def _cell(layer: Any, shape: ShapeOf) -> dict[str, Any]:
    if isinstance(layer, nnx.LSTMCell):
        from_input, from_state = layer.ii, layer.hi
    elif isinstance(layer, nnx.GRUCell | nnx.SimpleCell | nnx.OptimizedLSTMCell):
        from_input, from_state = layer.dense_i, layer.dense_h
    else:
        return {}
    if not (isinstance(from_input, nnx.Linear) and isinstance(from_state, nnx.Linear)):
        return {}
    return {"in_features": shape(from_input.kernel)[-2], "hidden_features": shape(from_state.kernel)[-2]}
