"""The usual causes of a difference between a layer and PyTorch's."""

import math

from flax import nnx
from torch import nn

from layerseq import paths
from layerseq.containers.layers import NORMS
from layerseq.paths import Layer
from layerseq.porting.builders import epsilon_of

_WEIGHTS = 'ls.assign(model, module, layout="torch") puts the axes of its weights in order.'
_FLATTEN = "A flatten needs the channels first, as in PyTorch: move them there with jnp.moveaxis(x, -1, 1)."
_GELU = "PyTorch's GELU is by default the exact one, which is nnx.gelu with approximate=False."
_PADDING = (
    'Flax pads a convolution by "SAME" unless told otherwise, which with a stride is uneven: give it numbers.'
)
_BY_CLASS: dict[tuple[type, ...], str] = {
    (nn.Linear, nn.Embedding): _WEIGHTS,
    (nn.Conv1d, nn.Conv2d, nn.Conv3d): f"{_PADDING} {_WEIGHTS}",
    (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d): (
        "For PyTorch's padding p, Flax needs dilation * (size - 1) - p on both sides, with output_padding "
        f"added to the second. {_WEIGHTS}"
    ),
    (nn.Flatten,): _FLATTEN,
    (nn.GELU,): _GELU,
}
FUNCTIONS = "Look at the functions that are called there, such as a GELU or a flatten."
CHANNELS_LAST = "If the whole model takes or gives its channels last, pass channels_last=True."


def is_flax_convolution(layer: object) -> bool:
    """Whether a layer is known to take its channels last."""
    return type(layer) in (nnx.Conv, nnx.ConvTranspose)


def has_flax_convolution(model: nnx.Module) -> bool:
    return any(is_flax_convolution(node) for _, node in paths.walk(model))


def for_module(module: nn.Module) -> str:
    """What to look at where the port of `module` gives another output for the same input."""
    for classes, advice in _BY_CLASS.items():
        if isinstance(module, classes):
            return advice
    if next(module.children(), None) is not None:
        return f"The layers in it that were compared agree. {FUNCTIONS}"
    return "Compare its settings and its weights."


def other_epsilon(layer: Layer, module: nn.Module) -> str | None:
    """Says so if two norms have different epsilons. At a variance near 1, the outputs would not show it."""
    if not isinstance(layer, NORMS) or not hasattr(module, "eps"):
        return None
    theirs = epsilon_of(module)
    if math.isclose(layer.epsilon, theirs, rel_tol=0.01):
        return None
    return f"has the epsilon {layer.epsilon:g}, and PyTorch's has {theirs:g}"
