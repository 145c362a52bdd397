"""Invertible layers, and distributions with exact densities made from chains of them."""

from layerseq.checkpoint import names as _names
from layerseq.flows.chain import Inverse, forward, inverse
from layerseq.flows.distributions import Flow, Join
from layerseq.flows.layers import Affine, Coupling, Cumsum, Permute

__all__ = ["Affine", "Coupling", "Cumsum", "Flow", "Inverse", "Join", "Permute", "forward", "inverse"]

_names.register("layerseq.flows", Affine, Coupling, Cumsum, Flow, Inverse, Join, Permute)
