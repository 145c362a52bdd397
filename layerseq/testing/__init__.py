"""Tools for testing your own layers."""

from layerseq.testing.checks import check_gradients, check_layer
from layerseq.testing.models import sequentials
from layerseq.testing.values import inputs

__all__ = ["check_gradients", "check_layer", "inputs", "sequentials"]
