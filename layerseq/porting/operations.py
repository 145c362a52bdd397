"""For each function of PyTorch that a `forward` may call between its layers, what does the same in a port.

A rule takes the function's own arguments, and so raises `TypeError` for one that it cannot follow. It gives a
layer, or a standard module of PyTorch's that stands for the call, or a list of these for several results.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch import Tensor, nn

from layerseq.containers.merges import add, concat
from layerseq.paths import Layer
from layerseq.ported import activations, operators
from layerseq.porting import builders

Rule = Callable[..., Any]
Axes = int | Sequence[int] | None


class Reshaping(NamedTuple):
    """A reshape. Which of its sizes follow the input shows only in several traces."""

    free_axis: int | None  # that of the user's -1


def _module(cls: type[nn.Module]) -> Rule:
    """For a function that takes its input, and then the arguments of a class."""

    def rule(x: Tensor, *args: Any, **kwargs: Any) -> nn.Module:
        kwargs.pop("_stacklevel", None)
        if kwargs.pop("dtype", None) is not None or kwargs.pop("antialias", False):
            raise TypeError
        return cls(*args, **kwargs)

    return rule


def _dropout(cls: Callable[[float], nn.Module]) -> Rule:
    return lambda x, p=0.5, training=True, train=True: cls(p).train(training and train)


def _with_weights(module: nn.Module, weight: Tensor | None, bias: Tensor | None) -> nn.Module:
    """A module takes only parameters, and raises `TypeError` for a tensor that was computed from them."""
    module.weight, module.bias = weight, bias  # type: ignore[assignment]
    return module


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> nn.Module:
    return _with_weights(nn.Linear(1, 1, device="meta"), weight, bias)


def _convolution(cls: type[nn.Module]) -> Rule:
    def rule(x: Tensor, weight: Tensor, bias: Tensor | None = None, *args: Any, **kwargs: Any) -> nn.Module:
        options = dict(zip(("stride", "padding", "dilation", "groups"), args, strict=False)) | kwargs
        groups = options.get("groups", 1)
        return _with_weights(cls(groups, groups, 1, **options, device="meta"), weight, bias)

    return rule


def _layer_norm(
    x: Tensor, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> nn.Module:
    return _with_weights(nn.LayerNorm(normalized_shape, eps, device="meta"), weight, bias)


def _group_norm(
    x: Tensor, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> nn.Module:
    return _with_weights(nn.GroupNorm(num_groups, x.shape[1], eps, device="meta"), weight, bias)


def _normalize(x: Tensor, p: float = 2, dim: int = 1, eps: float = 1e-12, out: None = None) -> Layer:
    if p != 2 or out is not None:
        raise TypeError
    return activations.Normalize(dim, eps)


def _clamp(x: Tensor, min: Any = None, max: Any = None) -> Layer:
    least = -math.inf if min is None else _number(min)
    most = math.inf if max is None else _number(max)
    return activations.Clamp(least, most)


def _number(value: object) -> float:
    if not isinstance(value, int | float | np.integer | np.floating):
        raise TypeError
    return value.item() if isinstance(value, np.generic) else value


def _binary(operation: str) -> Rule:
    def rule(left: Any, other: Any, *, rounding_mode: None = None) -> Layer:
        if rounding_mode is not None:
            raise TypeError
        if not isinstance(other, Tensor):
            return operators.WithNumber(operation, _number(other))
        if not isinstance(left, Tensor):
            return operators.WithNumber(operation, _number(left), is_number_first=True)
        return add if operation == "add" else operators.Combine(operation)

    return rule


def _reflected(operation: str) -> Rule:
    return lambda x, other: operators.WithNumber(operation, _number(other), is_number_first=True)


def _axes(dim: Axes) -> int | tuple[int, ...] | None:
    return dim if dim is None or isinstance(dim, int) else tuple(dim) or None


def _reduction(function: Callable[..., jax.Array]) -> Rule:
    return lambda x, dim=None, keepdim=False: functools.partial(function, axis=_axes(dim), keepdims=keepdim)


def _spread(function: Callable[..., jax.Array]) -> Rule:
    def rule(
        x: Tensor, dim: Axes, unbiased: bool = True, keepdim: bool = False, *, correction: float = 1
    ) -> Layer:
        if isinstance(dim, bool):
            raise TypeError
        return functools.partial(function, axis=_axes(dim), ddof=correction * unbiased, keepdims=keepdim)

    return rule


def _max(x: Tensor, dim: Any = None, keepdim: bool = False) -> Any:
    if isinstance(dim, Tensor):
        return operators.Combine("maximum")
    return jnp.max if dim is None else [operators.Largest(dim, keepdim)]  # It also gives the positions.


def _listed(values: tuple[Any, ...], named: Sequence[int] | None) -> tuple[int, ...]:
    """Sizes or axes, which PyTorch takes one by one or as a sequence."""
    if any(isinstance(value, torch.dtype) for value in values):
        raise TypeError
    return tuple(map(int, np.ravel(values or named or ())))


def _reshape(x: Tensor, *sizes: Any, shape: Any = None, size: Any = None) -> Reshaping:
    listed = _listed(sizes, shape or size)
    return Reshaping(listed.index(-1) if -1 in listed else None)


def _squeeze(x: Tensor, dim: Axes = None) -> Layer:
    if dim is None:
        return jnp.squeeze
    return functools.partial(
        jnp.squeeze, axis=tuple(int(axis) for axis in np.ravel(dim) if x.shape[axis] == 1)
    )


def _index(x: Tensor, index: Any) -> Layer:
    def plain(item: Any) -> object:
        if isinstance(item, slice):
            return tuple(None if end is None else _number(end) for end in (item.start, item.stop, item.step))
        if isinstance(item, bool):
            raise TypeError
        if item is ...:
            return "..."
        return None if item is None else _number(item)

    return operators.Index(tuple(map(plain, index if isinstance(index, tuple) else [index])))


def _split(x: Tensor, split_size: Any, dim: int = 0) -> list[Layer]:
    ends = np.cumsum([piece.shape[dim] for piece in x.split(split_size, dim)]).tolist()
    whole = (None,)
    before = [whole] * dim if dim >= 0 else ["..."]
    after = [whole] * (-dim - 1)
    return [operators.Index((*before, span, *after)) for span in zip([0, *ends], ends, strict=False)]


def _in_three_ranks(name: str, rule: Callable[[Any], Rule], cls: str) -> dict[str, Rule]:
    return {f"{name}{rank}d": rule(getattr(nn, f"{cls}{rank}d")) for rank in (1, 2, 3)}


_CLASSES = {
    **dict.fromkeys(("log_sigmoid", "logsigmoid"), nn.LogSigmoid),
    **{cls.__name__.lower(): cls for cls in (nn.ReLU, nn.ReLU6, nn.ELU, nn.CELU, nn.SELU, nn.GELU, nn.GLU)},
    **{
        cls.__name__.lower(): cls for cls in (nn.SiLU, nn.Mish, nn.Tanh, nn.Sigmoid, nn.Softplus, nn.Softsign)
    },
    **{cls.__name__.lower(): cls for cls in (nn.Hardtanh, nn.Hardsigmoid, nn.Hardswish, nn.Softmax)},
    "leaky_relu": nn.LeakyReLU,
    "log_softmax": nn.LogSoftmax,
    "interpolate": nn.Upsample,
    "pixel_shuffle": nn.PixelShuffle,
    "pixel_unshuffle": nn.PixelUnshuffle,
}
_FUNCTIONS = {
    **{name: getattr(jnp, name) for name in ("cos", "exp", "expm1", "log", "log1p", "sin", "sqrt", "square")},
    "abs": activations.absolute,
    "erf": jax.lax.erf,
    "neg": jnp.negative,
    "rsqrt": jax.lax.rsqrt,
}
_OPERATORS = {
    **{name: name for name in ("add", "sub", "mul", "div", "pow", "matmul", "maximum", "minimum")},
    **{
        "multiply": "mul",
        "subtract": "sub",
        "divide": "div",
        "truediv": "div",
        "bmm": "matmul",
        "mm": "matmul",
    },
}

# Their weights belong to the layer, and are no inputs of it.
WITH_WEIGHTS: dict[str, Rule] = {
    "linear": _linear,
    "layer_norm": _layer_norm,
    "group_norm": _group_norm,
    **_in_three_ranks("conv", _convolution, "Conv"),
}
# Their results may share the memory of their input.
VIEWS: dict[str, Rule] = {
    **dict.fromkeys(("view", "reshape"), _reshape),
    **dict.fromkeys(
        ("transpose", "swapaxes"),
        lambda x, dim0, dim1: functools.partial(jnp.swapaxes, axis1=dim0, axis2=dim1),
    ),
    **dict.fromkeys(("t", "T"), lambda x: jnp.transpose),
    "mT": lambda x: jnp.matrix_transpose,
    "permute": lambda x, *axes, dims=None: functools.partial(jnp.transpose, axes=_listed(axes, dims)),
    "flatten": lambda x, start_dim=0, end_dim=-1: nn.Flatten(start_dim, end_dim),
    "unflatten": lambda x, dim, sizes: nn.Unflatten(dim, tuple(sizes)),
    "squeeze": _squeeze,
    "unsqueeze": lambda x, dim: functools.partial(jnp.expand_dims, axis=dim),
    "getitem": _index,
    "chunk": lambda x, chunks, dim=0: [operators.Piece(number, chunks, dim) for number in range(chunks)],
    "split": _split,
    "detach": lambda x: jax.lax.stop_gradient,
    "dropout": _dropout(nn.Dropout),
    **_in_three_ranks("dropout", _dropout, "Dropout"),
}
RULES: dict[str, Rule] = {
    **WITH_WEIGHTS,
    **VIEWS,
    **{name: _module(cls) for name, cls in _CLASSES.items()},
    **{name: lambda x, function=function: function for name, function in _FUNCTIONS.items()},
    **{name: _binary(operation) for name, operation in _OPERATORS.items()},
    **{f"r{name}": _reflected(operation) for name, operation in _OPERATORS.items()},
    **{name: _reduction(getattr(jnp, name)) for name in ("mean", "sum", "prod", "amax", "amin")},
    **{name: _spread(getattr(jnp, name)) for name in ("std", "var")},
    **dict.fromkeys(("cat", "concat", "concatenate"), lambda tensors, dim=0: concat(dim)),
    **dict.fromkeys(("clamp", "clip", "clamp_min"), _clamp),
    **_in_three_ranks("max_pool", _module, "MaxPool"),
    **_in_three_ranks("avg_pool", _module, "AvgPool"),
    **_in_three_ranks("adaptive_max_pool", _module, "AdaptiveMaxPool"),
    **_in_three_ranks("adaptive_avg_pool", _module, "AdaptiveAvgPool"),
    "max": _max,
    "normalize": _normalize,
    "pad": lambda x, pad, mode="constant", value=None: builders.pad(pad, mode, value),
    "stack": lambda tensors, dim=0: functools.partial(jnp.stack, axis=dim),
}
