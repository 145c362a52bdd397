"""The short repr of a container. Flax's own shows every attribute, which for a deep model takes pages."""

import numpy as np
from flax import nnx

from layerseq import paths
from layerseq.packing import find_runs
from layerseq.paths import Layer

_MOST_LINES = 16
_MOST_INLINE = 4


def list_repr(container: paths.Container) -> str:
    """One line per layer, with repeats folded and the middle of a long list left out."""
    texts = [brief(layer) for layer in paths.layers_of(container)]
    labels = paths.labels_of(container)
    runs = {run.start: run for run in find_runs(texts) if run.repeats > 2}
    lines = []
    position = 0
    while position < len(texts):
        run = runs.get(position)
        if run:
            pattern = _inline(texts[position : position + run.period])
            lines.append(f"{labels[position]}..{labels[run.stop - 1]}: {run.repeats} x ({pattern})")
            position = run.stop
        else:
            lines.append(f"{labels[position]}: {texts[position]}")
            position += 1
    if len(lines) > _MOST_LINES:
        lines[_MOST_LINES // 2 : -_MOST_LINES // 2] = ["..."]
    name = paths.name_of(container)
    if not lines:
        return f"{name}()"
    body = "".join(f"  {line}\n" for line in lines)
    return f"{name}(\n{body})"


def _inline(texts: list[str]) -> str:
    shown = texts[:_MOST_INLINE]
    if len(texts) > _MOST_INLINE:
        shown.append("...")
    return ", ".join(shown)


def brief(layer: Layer, nested: bool = False) -> str:
    """A layer in one line. A container that is `nested` shows only how long it is."""
    name = paths.name_of(layer)
    if isinstance(layer, paths.Container):
        inner = paths.layers_of(layer)
        if nested or len(inner) > _MOST_INLINE:
            return f"{name}({len(inner)} layers)"
        return f"{name}({_inline([brief(item, nested=True) for item in inner])})"
    if isinstance(layer, nnx.Linear):
        return f"{name}({layer.in_features} -> {layer.out_features})"
    if isinstance(layer, nnx.Conv | nnx.ConvTranspose):
        return f"{name}({layer.in_features} -> {layer.out_features}, {_window_of(layer)})"
    if isinstance(layer, nnx.Embed):
        return f"{name}({layer.num_embeddings} -> {layer.features})"
    if isinstance(layer, nnx.MultiHeadAttention):
        return f"{name}({layer.in_features} -> {layer.out_features}, {layer.num_heads} heads)"
    if isinstance(layer, nnx.Dropout):
        return f"{name}({layer.rate})"
    return name


def _window_of(layer: nnx.Conv | nnx.ConvTranspose) -> str:
    size = "x".join(map(str, np.atleast_1d(layer.kernel_size)))
    strides = np.atleast_1d(layer.strides or 1)
    if (strides == 1).all():
        return size
    return f"{size}, stride {'x'.join(map(str, strides))}"
