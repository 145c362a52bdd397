"""A layer list for Flax NNX: edited like a list, trained like a scan."""

from layerseq import flows, testing
from layerseq.addressing.assign import assign
from layerseq.addressing.capture import capture
from layerseq.addressing.layers import layers, replace
from layerseq.autodiff.parameters import freeze, move, parameters, unfreeze, zero_tangent
from layerseq.autodiff.tangent import Tangent
from layerseq.autodiff.transforms import grad, jvp, value_and_grad, vjp
from layerseq.checkpoint.api import load, save
from layerseq.containers.branches import Parallel, Splat, Zip
from layerseq.containers.layers import DropPath, flatten
from layerseq.containers.merges import add, agree, concat
from layerseq.containers.mlp import mlp
from layerseq.containers.sequential import Residual, Sequential, differentiable_reduce
from layerseq.containers.switch import Switch
from layerseq.errors import (
    BadIndexError,
    BadKeyError,
    BadTypeError,
    BadValueError,
    CheckpointError,
    DivergenceError,
    LayerseqError,
    MissingFileError,
    StorageError,
    StructureError,
    UsageError,
)
from layerseq.inspection.explain import explain
from layerseq.inspection.nonfinite import first_nonfinite
from layerseq.inspection.summary import summary
from layerseq.optim.optimizer import Optimizer
from layerseq.runtime.hold import hold
from layerseq.runtime.jit import jit
from layerseq.training.fit import fit, fit_ensemble
from layerseq.training.history import History
from layerseq.training.inference import evaluate, predict
from layerseq.training.stopping import EarlyStopping

__version__ = "0.2.0"

__all__ = [
    "BadIndexError",
    "BadKeyError",
    "BadTypeError",
    "BadValueError",
    "CheckpointError",
    "DivergenceError",
    "DropPath",
    "EarlyStopping",
    "History",
    "LayerseqError",
    "MissingFileError",
    "Optimizer",
    "Parallel",
    "Residual",
    "Sequential",
    "Splat",
    "StorageError",
    "StructureError",
    "Switch",
    "Tangent",
    "UsageError",
    "Zip",
    "add",
    "agree",
    "assign",
    "capture",
    "concat",
    "differentiable_reduce",
    "evaluate",
    "explain",
    "first_nonfinite",
    "fit",
    "fit_ensemble",
    "flatten",
    "flows",
    "freeze",
    "grad",
    "hold",
    "jit",
    "jvp",
    "layers",
    "load",
    "mlp",
    "move",
    "parameters",
    "predict",
    "replace",
    "save",
    "summary",
    "testing",
    "unfreeze",
    "value_and_grad",
    "vjp",
    "zero_tangent",
]
