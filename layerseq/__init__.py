"""A layer list for Flax NNX: edited like a list, trained like a scan."""

import importlib as _importlib
import typing as _typing

from layerseq.addressing.assign import assign
from layerseq.addressing.capture import capture
from layerseq.addressing.finding import layers, replace
from layerseq.autodiff.parameters import freeze, move, parameters, unfreeze, zero_tangent
from layerseq.autodiff.tangent import Tangent
from layerseq.autodiff.transforms import grad, jvp, value_and_grad, vjp
from layerseq.autodiff.weighted_mean import Mean
from layerseq.checkpoint.save_load import load, save
from layerseq.compiler import hold, jit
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
from layerseq.porting.from_torch import from_torch
from layerseq.resizing.units import Units, units
from layerseq.training.fit import fit, fit_ensemble
from layerseq.training.inference import evaluate, predict
from layerseq.training.run.history import History
from layerseq.training.run.stopping import EarlyStopping
from layerseq.training.step.stats import layer_stats
from layerseq.version import VERSION as _VERSION

# These are imported on first use. A function cannot be: pdoc looks for it in the module's `__dict__`.
_LAZY = ("flows", "testing")

if _typing.TYPE_CHECKING:
    from layerseq import flows, testing
else:  # A type checker that saw `__getattr__` would accept any misspelt name.

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            raise AttributeError(f"module 'layerseq' has no attribute {name!r}")
        return _importlib.import_module(f"layerseq.{name}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *_LAZY})


__version__ = _VERSION

__all__ = [  # noqa: RUF022 (The API reference has this order.)
    # Containers and layers
    "Sequential",
    "Residual",
    "Parallel",
    "Zip",
    "Switch",
    "Splat",
    "mlp",
    "DropPath",
    "flatten",
    "add",
    "concat",
    "agree",
    "differentiable_reduce",
    # Training
    "fit",
    "fit_ensemble",
    "evaluate",
    "predict",
    "History",
    "Mean",
    "EarlyStopping",
    "Optimizer",
    "jit",
    "hold",
    # Gradients
    "grad",
    "value_and_grad",
    "vjp",
    "jvp",
    "Tangent",
    "zero_tangent",
    "move",
    "parameters",
    "freeze",
    "unfreeze",
    # Paths
    "layers",
    "replace",
    "assign",
    "capture",
    # Units
    "units",
    "Units",
    # Files, and PyTorch
    "save",
    "load",
    "from_torch",
    # Looking inside
    "summary",
    "explain",
    "layer_stats",
    "first_nonfinite",
    # Errors
    "LayerseqError",
    "BadIndexError",
    "BadKeyError",
    "BadTypeError",
    "BadValueError",
    "CheckpointError",
    "DivergenceError",
    "MissingFileError",
    "StorageError",
    "StructureError",
    "UsageError",
    # Subpackages
    "flows",
    "testing",
]
