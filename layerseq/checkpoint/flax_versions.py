"""What differs between the layers of the supported Flax versions."""

import functools
from typing import Any

import jax
from flax import nnx

from layerseq.arrays import is_array_type
from layerseq.paths import Node
from layerseq.upstream.statistics import keep_if_frozen


@functools.cache
def _scales_are_parameters() -> bool:
    """WeightNorm keeps its scales in bare arrays under Flax 0.12.8, and in Params later."""
    found: list[Any] = []

    def probe() -> None:
        rngs = nnx.Rngs(0)
        found.extend((nnx.WeightNorm(nnx.Linear(1, 1, rngs=rngs), rngs=rngs).scales or {}).values())

    jax.eval_shape(probe)
    return isinstance(found[0], nnx.Variable)


def may_be_bare(node: Node, attribute: str) -> bool:
    """Whether this attribute holds arrays under one version and Variables under another."""
    return isinstance(node, nnx.WeightNorm) and attribute == "scales"


def adapt(node: Node) -> None:
    """Gives a loaded layer the form that the installed Flax would have given it."""
    keep_if_frozen(node)
    scales = vars(node).get("scales") if may_be_bare(node, "scales") else None
    if scales is None:
        return
    if type(scales) is not dict or not all(
        isinstance(s, nnx.Variable) or is_array_type(type(s)) for s in scales.values()
    ):
        raise ValueError("a WeightNorm's scales are not a dict of arrays")
    for key, scale in scales.items():
        if isinstance(scale, nnx.Variable) != _scales_are_parameters():
            scales[key] = scale.get_raw_value() if isinstance(scale, nnx.Variable) else nnx.Param(scale)
