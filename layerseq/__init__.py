"""A layer list for Flax NNX: edited like a list, trained like a scan."""

from layerseq.autodiff.parameters import freeze, move, parameters, unfreeze, zero_tangent
from layerseq.autodiff.tangent import Tangent
from layerseq.autodiff.transforms import grad, jvp, value_and_grad, vjp
from layerseq.containers.branches import Parallel, Splat, Zip
from layerseq.containers.merges import add, agree, concat
from layerseq.containers.mlp import mlp
from layerseq.containers.sequential import Residual, Sequential, differentiable_reduce
from layerseq.containers.switch import Switch
from layerseq.errors import CheckpointError, DivergenceError, LayerseqError, StructureError
from layerseq.execution.jit import jit
from layerseq.optim.optimizer import Optimizer
