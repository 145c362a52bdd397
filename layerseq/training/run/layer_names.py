"""Keeps each layer's statistics under the layer's present path, through edits of the model."""

import weakref
from collections.abc import Callable, Iterable

from flax import nnx

from layerseq import paths
from layerseq.training.trainer.stats import split_name

_REMOVED = " (removed at step "


class LayerNames:
    """Knows which layer each name such as "grad_norm/3" is of."""

    def __init__(self, model: nnx.Module):
        self._model = model
        # By name: the statistic, the layer, and the rest of the path, as that of a parameter in the layer.
        self._owners: dict[str, tuple[str, Callable[[], nnx.Pytree | None], str]] = {}
        self._seen: set[str] = set()

    def _modules(self) -> dict[str, nnx.Pytree]:
        return {
            paths.join(parts): node for parts, node in paths.walk(self._model) if isinstance(node, nnx.Pytree)
        }

    def note(self, names: Iterable[str]) -> None:
        """Learns the layers of new names. The model must be as it was when those were logged."""
        new = {name: split_name(name) for name in names if name not in self._seen}
        self._seen.update(new)
        modules = self._modules() if any(new.values()) else {}
        for name, parts in new.items():
            if parts is None:
                continue
            statistic, path = parts
            holder, _, last = path.rpartition("/")
            if _REMOVED in name:  # It comes from a file.
                self._owners[name] = statistic, lambda: None, ""
            elif path in modules:
                self._owners[name] = statistic, weakref.ref(modules[path]), ""
            elif holder in modules and hasattr(modules[holder], last):
                self._owners[name] = statistic, weakref.ref(modules[holder]), f"/{last}"

    def after_edits(self, step: int) -> dict[str, str]:
        """The new name for each that is of a layer, in the model's order, and last those that have left."""
        if not self._owners:
            return {}
        places = {id(node): (number, path) for number, (path, node) in enumerate(self._modules().items())}
        present, removed = [], {}
        for name, (statistic, layer, rest) in self._owners.items():
            place = places.get(id(layer()))
            if place is not None:
                number, path = place
                present.append((statistic, number, name, f"{statistic}/" + f"{path}{rest}".lstrip("/")))
            elif _REMOVED in name:
                removed[name] = name
            else:
                removed[name] = f"{name}{_REMOVED}{step})"
        renamed = {old: new for _, _, old, new in sorted(present)} | removed
        self._owners = {new: self._owners[old] for old, new in renamed.items()}
        self._seen = self._seen - renamed.keys() | set(renamed.values())
        return renamed
