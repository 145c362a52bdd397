"""For each class of `torch.nn` that can be ported, a layer that behaves alike, with blank weights."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from flax import nnx
from torch import nn

from layerseq.containers.layers import flatten
from layerseq.paths import Layer
from layerseq.ported import activations, linear, norms, resampling, shapes
from layerseq.ported.linear import Sizes

# `Any`, because PyTorch's classes share their attributes but no public base.
Builder = Callable[[Any], Layer]
_PADDING_MODES = {"zeros": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}
# ZeroPad is a ConstantPad.
_PADDING_CLASSES = {
    "Constant": "constant",
    "Reflection": "reflect",
    "Replication": "replicate",
    "Circular": "circular",
}
_BLANK = nnx.initializers.zeros


class SettingError(Exception):
    """A setting that no layer here has. The message says which, and what to do."""


def dtype_of(tensor: torch.Tensor) -> np.dtype:
    return jnp.dtype(str(tensor.dtype).removeprefix("torch."))


def _options(module: Any) -> dict[str, Any]:
    """What Flax's layers with weights all take."""
    options: dict[str, Any] = {"rngs": nnx.Rngs(0)}
    if module.weight is not None:
        options["param_dtype"] = dtype_of(module.weight)
    return options


def _blank(tensor: torch.Tensor) -> jax.Array:
    return jnp.zeros(tensor.shape, dtype_of(tensor))


# The sizes are those of the weights. Code that prunes a layer seldom updates its attributes.
def _linear(module: nn.Linear) -> Layer:
    outputs, inputs = module.weight.shape
    return nnx.Linear(
        inputs, outputs, use_bias=module.bias is not None, kernel_init=_BLANK, **_options(module)
    )


def unembed(module: nn.Linear) -> Layer:
    """For a Linear whose weight is an embedding's too."""
    return linear.Unembed(_blank(module.weight), None if module.bias is None else _blank(module.bias))


def _window_options(module: Any) -> dict[str, Any]:
    return {
        "strides": _sizes(module.stride),
        "kernel_dilation": _sizes(module.dilation),
        "use_bias": module.bias is not None,
        "kernel_init": _BLANK,
        **_options(module),
    }


def _reaches(module: Any) -> list[int]:
    """How far a window reaches beyond its first place, along each axis."""
    return [
        (size - 1) * gap for size, gap in zip(module.weight.shape[2:], _sizes(module.dilation), strict=True)
    ]


def _conv(module: Any) -> Layer:
    outputs, inputs, *window = module.weight.shape
    if module.padding == "same":
        padding = tuple((reach // 2, reach - reach // 2) for reach in _reaches(module))
    elif module.padding == "valid":
        padding = ((0, 0),) * len(window)
    else:
        padding = tuple((margin, margin) for margin in _sizes(module.padding))
    return linear.Conv(
        inputs * module.groups,
        outputs,
        tuple(window),
        padding=padding,
        padding_mode=_PADDING_MODES[module.padding_mode],
        feature_group_count=module.groups,
        **_window_options(module),
    )


def _conv_transpose(module: Any) -> Layer:
    inputs, outputs, *window = module.weight.shape
    # PyTorch's padding is that of the convolution which this one transposes, so it crops.
    settings = zip(_reaches(module), _sizes(module.padding), _sizes(module.output_padding), strict=True)
    padding = tuple((reach - crop, reach - crop + extra) for reach, crop, extra in settings)
    return linear.ConvTranspose(
        inputs,
        outputs * module.groups,
        tuple(window),
        groups=module.groups,
        padding=padding,
        **_window_options(module),
    )


def _embedding(module: nn.Embedding) -> Layer:
    if module.max_norm is not None or module.scale_grad_by_freq:
        raise SettingError("has max_norm or scale_grad_by_freq. Turn that off if you can do without it")
    rows, width = module.weight.shape
    padding = None if module.padding_idx is None else module.padding_idx % rows
    return linear.Embed(rows, width, padding_idx=padding, embedding_init=_BLANK, **_options(module))


def _norm_options(module: Any) -> dict[str, Any]:
    return {
        "epsilon": float(module.eps),
        "use_scale": module.weight is not None,
        "use_bias": module.bias is not None,
        "use_fast_variance": False,  # Flax's one-pass variance loses digits where the mean is large.
        **_options(module),
    }


def _batch_norm(module: Any) -> Layer:
    if not module.track_running_stats or module.running_mean is None:
        raise SettingError("keeps no running statistics. Build it with track_running_stats=True")
    if module.momentum is None:
        raise SettingError(
            "has momentum=None, a plain mean over all batches. Give it a momentum, such as 0.1"
        )
    layer = norms.BatchNorm(
        len(module.running_mean),
        momentum=1 - float(module.momentum),  # Flax's is the share of the old value.
        use_running_average=not module.training,
        **_norm_options(module),
    )
    dtype = jnp.promote_types(dtype_of(module.running_mean), jnp.float32)
    for statistic in (layer.mean, layer.var):
        statistic.set_raw_value(statistic[...].astype(dtype))
    return layer


def _instance_norm(rank: int, module: Any) -> Layer:
    if module.track_running_stats:
        raise SettingError("keeps running statistics. Build it with track_running_stats=False")
    return norms.InstanceNorm(module.num_features, feature_axes=-1 - rank, **_norm_options(module))


def _group_norm(module: nn.GroupNorm) -> Layer:
    return norms.GroupNorm(module.num_channels, module.num_groups, **_norm_options(module))


def _last_axes(module: nn.LayerNorm | nn.RMSNorm) -> dict[str, Any]:
    shape = _sizes(module.normalized_shape)
    axes = -1 if len(shape) == 1 else tuple(range(-len(shape), 0))
    return {"num_features": math.prod(shape), "reduction_axes": axes, "feature_axes": axes}


def _layer_norm(module: nn.LayerNorm) -> Layer:
    return norms.LayerNorm(**_last_axes(module), **_norm_options(module))


def _rms_norm(module: nn.RMSNorm) -> Layer:
    has_scale = module.weight is not None
    return norms.RMSNorm(
        **_last_axes(module), epsilon=epsilon_of(module), use_scale=has_scale, **_options(module)
    )


def epsilon_of(norm: Any) -> float:
    """A norm's epsilon. An RMSNorm's is by default that of the dtype in which PyTorch computes."""
    if norm.eps is not None:
        return float(norm.eps)
    is_double = norm.weight is not None and norm.weight.dtype == torch.float64
    return float(np.finfo(np.float64 if is_double else np.float32).eps)


def _dropout(cls: type[nnx.Dropout], rank: int, module: Any) -> Layer:
    """A dropout with one draw for all of the last `rank` axes. It gets its random stream later."""
    return cls(float(module.p), broadcast_dims=tuple(range(-rank, 0)), deterministic=not module.training)


def _sizes(value: int | Iterable[int], rank: int = 1) -> Sizes:
    sizes = tuple(int(size) for size in np.ravel(value))  # type: ignore[arg-type]
    return sizes * rank if len(sizes) == 1 else sizes


def _pool_window(rank: int, module: Any) -> tuple[Sizes, Sizes, Sizes]:
    strides = module.stride or module.kernel_size
    return _sizes(module.kernel_size, rank), _sizes(strides, rank), _sizes(module.padding, rank)


def _require_no_indices(module: Any) -> None:
    if getattr(module, "return_indices", False):
        raise SettingError("returns indices. Build it with return_indices=False")


def _max_pool(rank: int, module: Any) -> Layer:
    _require_no_indices(module)
    return shapes.MaxPool(*_pool_window(rank, module), _sizes(module.dilation, rank), bool(module.ceil_mode))


def _avg_pool(rank: int, module: Any) -> Layer:
    divisor = getattr(module, "divisor_override", None)
    flags = bool(module.ceil_mode), bool(module.count_include_pad)
    return shapes.AvgPool(*_pool_window(rank, module), *flags, divisor)


def _adaptive_pool(maximum: bool, rank: int, module: Any) -> Layer:
    _require_no_indices(module)
    sizes = module.output_size if isinstance(module.output_size, Iterable) else [module.output_size] * rank
    return shapes.AdaptivePool(tuple(None if size is None else int(size) for size in sizes), maximum)


def _flatten(module: nn.Flatten) -> Layer:
    if (module.start_dim, module.end_dim) == (1, -1):
        return flatten
    return shapes.Flatten(module.start_dim, module.end_dim)


def pad(amounts: Iterable[int], mode: str, value: float | None = None) -> Layer:
    """PyTorch lists the amounts from the last axis on."""
    padding = tuple((int(low), int(high)) for low, high in np.reshape(list(amounts), (-1, 2))[::-1])
    if mode != "constant" and np.min(padding) < 0:
        raise SettingError(
            f"pads by a negative amount in the mode '{mode}'. Cut the entries off with a slice"
        )
    return resampling.Pad(padding, _PADDING_MODES.get(mode, mode), float(value or 0))


def _padding(mode: str, module: Any) -> Layer:
    return pad(module.padding, mode, getattr(module, "value", None))


def _upsample(module: nn.Upsample) -> Layer:
    sizes = () if module.size is None else _sizes(module.size)
    factors = () if module.scale_factor is None else tuple(map(float, np.ravel(module.scale_factor)))
    flags = bool(module.align_corners), bool(module.recompute_scale_factor)
    return resampling.Upsample(sizes, factors, module.mode, *flags)


def _by_rank(builder: Callable[..., Layer], *classes: type) -> dict[type, Builder]:
    """The builders for the classes of one, two and three spatial axes."""
    return {cls: functools.partial(builder, rank) for rank, cls in enumerate(classes, 1)}


BUILDERS: dict[type, Builder] = {
    nn.Linear: _linear,
    nn.Embedding: _embedding,
    **dict.fromkeys((nn.Conv1d, nn.Conv2d, nn.Conv3d), _conv),
    **dict.fromkeys((nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d), _conv_transpose),
    **dict.fromkeys((nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm), _batch_norm),
    **_by_rank(_instance_norm, nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d),
    nn.GroupNorm: _group_norm,
    nn.LayerNorm: _layer_norm,
    nn.RMSNorm: _rms_norm,
    **_by_rank(_max_pool, nn.MaxPool1d, nn.MaxPool2d, nn.MaxPool3d),
    **_by_rank(_avg_pool, nn.AvgPool1d, nn.AvgPool2d, nn.AvgPool3d),
    **_by_rank(
        functools.partial(_adaptive_pool, True),
        nn.AdaptiveMaxPool1d,
        nn.AdaptiveMaxPool2d,
        nn.AdaptiveMaxPool3d,
    ),
    **_by_rank(
        functools.partial(_adaptive_pool, False),
        nn.AdaptiveAvgPool1d,
        nn.AdaptiveAvgPool2d,
        nn.AdaptiveAvgPool3d,
    ),
    **{
        getattr(nn, f"{name}Pad{rank}d"): functools.partial(_padding, mode)
        for name, mode in _PADDING_CLASSES.items()
        for rank in (1, 2, 3)
    },
    nn.Upsample: _upsample,
    nn.PixelShuffle: lambda module: resampling.PixelShuffle(module.upscale_factor, is_inverse=False),
    nn.PixelUnshuffle: lambda module: resampling.PixelShuffle(module.downscale_factor, is_inverse=True),
    nn.Flatten: _flatten,
    nn.Unflatten: lambda module: shapes.Unflatten(module.dim, _sizes(module.unflattened_size)),
    nn.Dropout: functools.partial(_dropout, nnx.Dropout, 0),
    nn.Dropout1d: functools.partial(_dropout, nnx.Dropout, 1),
    # It alone takes three axes for a batch, and not for one example.
    nn.Dropout2d: functools.partial(_dropout, norms.ChannelDropout, 0),
    nn.Dropout3d: functools.partial(_dropout, nnx.Dropout, 3),
    nn.Identity: lambda module: jax.nn.identity,
    nn.ReLU: lambda module: jax.nn.relu,
    nn.PReLU: lambda module: activations.PReLU(_blank(module.weight)),
}
# Those of several steps, each of which would round in 16 bits.
COMPOSED: dict[type, Builder] = {
    nn.Tanh: lambda module: jnp.tanh,
    nn.Sigmoid: lambda module: jax.nn.sigmoid,
    nn.LogSigmoid: lambda module: jax.nn.log_sigmoid,
    nn.SiLU: lambda module: jax.nn.silu,
    nn.Mish: lambda module: jax.nn.mish,
    nn.SELU: lambda module: jax.nn.selu,
    nn.Softsign: lambda module: jax.nn.soft_sign,
    nn.Hardsigmoid: lambda module: jax.nn.hard_sigmoid,
    nn.Hardswish: lambda module: jax.nn.hard_silu,
    nn.GELU: lambda module: functools.partial(jax.nn.gelu, approximate=module.approximate == "tanh"),
    nn.ELU: lambda module: functools.partial(jax.nn.elu, alpha=float(module.alpha)),
    nn.CELU: lambda module: functools.partial(jax.nn.celu, alpha=float(module.alpha)),
    nn.GLU: lambda module: functools.partial(jax.nn.glu, axis=module.dim),
    nn.LeakyReLU: lambda module: activations.LeakyReLU(float(module.negative_slope)),
    # ReLU6 is a Hardtanh.
    nn.Hardtanh: lambda module: activations.Hardtanh(float(module.min_val), float(module.max_val)),
    nn.Softplus: lambda module: activations.Softplus(float(module.beta), float(module.threshold)),
    nn.Softmax: lambda module: activations.Softmax(module.dim, log=False),
    nn.LogSoftmax: lambda module: activations.Softmax(module.dim, log=True),
}
BUILDERS.update(COMPOSED)
