"""Tools for testing your own layers."""

from layerseq.testing.gradients import check_gradients
from layerseq.testing.strategies import sequentials

__all__ = ["check_gradients", "sequentials"]
