"""Tools for testing your own layers."""

from layerseq.testing.checks import check_gradients, check_layer, check_port
from layerseq.testing.strategies import inputs, sequentials

__all__ = ["check_gradients", "check_layer", "check_port", "inputs", "sequentials"]
