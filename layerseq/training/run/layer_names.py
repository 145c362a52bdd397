"""Keeps each layer's statistics under the layer's present path, through edits of the model."""

import weakref
from collections.abc import Callable, Iterable
from typing import NamedTuple

from flax import nnx

from layerseq import paths
from layerseq.training.step.stats import split_name

_REMOVED = " (removed at step "


class _Statistic(NamedTuple):
    """What a name such as "grad_norm/3" stands for."""

    kind: str  # such as "grad_norm"
    layer: Callable[[], nnx.Pytree | None]  # a weak reference
    rest: str = ""  # of the path, as that of a parameter in the layer


class LayerNames:
    """Knows which layer each name such as "grad_norm/3" is of."""

    def __init__(self, model: nnx.Module):
        self._model = model
        self._statistics: dict[str, _Statistic] = {}  # by name
        self._seen: set[str] = set()

    def _modules(self) -> dict[str, nnx.Pytree]:
        return {
            paths.join(parts): node for parts, node in paths.walk(self._model) if isinstance(node, nnx.Pytree)
        }

    def note(self, names: Iterable[str]) -> None:
        """Learns the layers of new names. The model must be as it was when those were logged."""
        new = {name: split_name(name) for name in names if name not in self._seen}
        self._seen.update(new)
        if not any(new.values()):
            return
        modules = self._modules()
        for name, parts in new.items():
            if parts is None:
                continue
            kind, path = parts
            holder, _, last = path.rpartition("/")
            if _REMOVED in name:  # It comes from a file.
                self._statistics[name] = _Statistic(kind, lambda: None)
            elif path in modules:
                self._statistics[name] = _Statistic(kind, weakref.ref(modules[path]))
            elif holder in modules and hasattr(modules[holder], last):
                self._statistics[name] = _Statistic(kind, weakref.ref(modules[holder]), f"/{last}")

    def after_edits(self, step: int) -> dict[str, str]:
        """The new name for each that is of a layer, in the model's order, and last those that have left."""
        if not self._statistics:
            return {}
        places = {id(node): (number, path) for number, (path, node) in enumerate(self._modules().items())}
        present, removed = [], {}
        for name, (kind, layer, rest) in self._statistics.items():
            place = places.get(id(layer()))
            if place is not None:
                number, layer_path = place
                path = f"{layer_path}{rest}".lstrip("/")
                present.append((kind, number, name, f"{kind}/{path}"))
            elif _REMOVED in name:
                removed[name] = name
            else:
                removed[name] = self._name_after_removal(name, step)
        renamed = {old: new for _, _, old, new in sorted(present)} | removed
        self._statistics = {new: self._statistics[old] for old, new in renamed.items()}
        self._seen.difference_update(renamed.keys())
        self._seen.update(renamed.values())
        return renamed

    def _name_after_removal(self, name: str, step: int) -> str:
        """A name that is still free: several layers may leave one path between two steps."""
        free = f"{name}{_REMOVED}{step})"
        count = 1
        while free in self._statistics:
            count += 1
            free = f"{name}{_REMOVED}{step}, {count})"
        return free
