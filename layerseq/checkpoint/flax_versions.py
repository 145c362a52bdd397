"""Lets a file that was saved under one supported version of Flax load under another."""

import functools

import jax
from flax import nnx

from layerseq.arrays import is_array_type
from layerseq.paths import Node
from layerseq.upstream.statistics import keep_if_frozen


@functools.cache
def _scales_are_parameters() -> bool:
    """WeightNorm keeps its scales in bare arrays under Flax 0.12.8, and in Params later."""
    found: list[object] = []

    def probe() -> None:
        rngs = nnx.Rngs(0)
        found.extend((nnx.WeightNorm(nnx.Linear(1, 1, rngs=rngs), rngs=rngs).scales or {}).values())

    jax.eval_shape(probe)  # In a trace, the layer's initializers compile nothing.
    return isinstance(found[0], nnx.Variable)


def may_be_bare(node: Node, attribute: str) -> bool:
    """Whether this attribute holds arrays under one version and Variables under another."""
    return isinstance(node, nnx.WeightNorm) and attribute == "scales"


def adapt(node: Node) -> None:
    """Gives a loaded layer the form that the installed Flax would have given it."""
    keep_if_frozen(node)
    if not may_be_bare(node, "scales"):
        return
    scales = vars(node).get("scales")
    if scales is None:
        return
    if type(scales) is not dict or not all(map(_is_scale, scales.values())):
        raise ValueError("a WeightNorm's scales are not a dict of arrays")
    for key, scale in scales.items():
        is_variable = isinstance(scale, nnx.Variable)
        if is_variable and not _scales_are_parameters():
            scales[key] = scale.get_raw_value()
        elif not is_variable and _scales_are_parameters():
            scales[key] = nnx.Param(scale)


def _is_scale(value: object) -> bool:
    return isinstance(value, nnx.Variable) or is_array_type(type(value))
