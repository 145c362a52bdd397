"""Tools for testing your own layers."""

from layerseq.testing.checks import check_gradients, check_layer
from layerseq.testing.models import sequentials
from layerseq.testing.ports import check_port
from layerseq.testing.values import inputs

__all__ = ["check_gradients", "check_layer", "check_port", "inputs", "sequentials"]
