"""Collects one member's history while it trains, and stops the member when it diverges.

Results come a chunk at a time, so they are kept in pieces and joined only when a `History` is asked for.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from flax import nnx

from layerseq import paths
from layerseq.errors import BadValueError, DivergenceError
from layerseq.training.run.history import History
from layerseq.training.step.member import Member
from layerseq.training.step.metrics import by_name, idle_in
from layerseq.training.step.stats import split_name

_MOST_SKIPS = 100
_REMOVED = " (removed at step "


class Log:
    """What has happened to `member` in a run. With `skips`, it goes on after a step that is not finite."""

    def __init__(self, member: Member, skips: bool):
        self.member = member
        self.steps = 0
        self.skipped: list[int] = []
        self.validated: list[int] = []
        self.paused_at = 0  # its position at the last pause that was completed
        self.has_ended = False  # by a callback, or by divergence
        self.idle = set(range(len(member.optimizers)))  # the optimizers that have trained nothing yet
        self.last_loss = np.nan
        self.error: DivergenceError | None = None
        self._skips = skips
        self._pieces: dict[str, list[np.ndarray]] = {}
        self.logged: dict[str, list[int]] = {}  # for what callbacks have logged, the steps before each value
        self._layer_names = _LayerNames(member.model)

    @property
    def position(self) -> int:
        """How many of the run's batches the member has had."""
        return self.steps + len(self.skipped)

    def restore(
        self,
        values: Mapping[str, np.ndarray],
        skipped: Sequence[int],
        validated: Sequence[int],
        logged: Mapping[str, Sequence[int]],
    ) -> None:
        """Goes on from a saved history."""
        self._pieces = {name: [array] for name, array in values.items()}
        self.steps = len(values["loss"])
        self.idle = set()
        self.skipped = list(skipped)
        self.validated = list(validated)
        self.logged = {name: list(map(int, steps)) for name, steps in logged.items()}

    def add_steps(self, metrics: Mapping[str, np.ndarray], is_finite: bool) -> None:
        """Appends some steps' loss and metrics. Unless it `is_finite`, the last step was not applied."""
        self.idle &= idle_in(metrics)
        self.last_loss = float(metrics["loss"][-1])
        count = len(metrics["loss"])
        if not is_finite:
            count -= 1
        applied = by_name({name: values[:count].copy() for name, values in metrics.items()})
        self._add(applied, self.steps, is_validation=False)
        self.steps += count
        if not is_finite:
            self._skip_or_stop()

    def _skip_or_stop(self) -> None:
        position = self.position
        just_before = list(range(position + 1 - _MOST_SKIPS, position))
        is_one_too_many = self.skipped[-len(just_before) :] == just_before
        if self._skips and not is_one_too_many:
            self.skipped.append(position)
            return
        cause = f"the loss is {self.last_loss}"
        if np.isfinite(self.last_loss):
            cause = "the loss is finite, but its update is not"
        if self._skips:
            cause += f", for the {_MOST_SKIPS}th time in a row"
        self.fail(
            f"training diverged at step {self.steps}: {cause}. The model and the optimizer are as they "
            "were before it."
        )

    def end(self) -> None:
        """Stops the member for the rest of the run."""
        self.has_ended = True
        self.member.stopped = True

    def fail(self, message: str) -> None:
        """Stops the member, which has diverged."""
        self.end()
        self.error = DivergenceError(message, self.steps, self.history())

    def add_validation(self, metrics: Mapping[str, np.ndarray]) -> None:
        """Appends the results of one validation."""
        rows = {f"val_{name}": np.asarray(value)[None] for name, value in metrics.items()}
        self._add(rows, len(self.validated), is_validation=True)
        self.validated.append(self.steps)

    def _add(self, metrics: Mapping[str, np.ndarray], rows_before: int, is_validation: bool) -> None:
        # A metric that only some batches report is NaN at the others, so that all stay aligned.
        count = len(next(iter(metrics.values())))
        for name, pieces in self._pieces.items():
            is_of_this_kind = name not in self.logged and name.startswith("val_") == is_validation
            if is_of_this_kind and name not in metrics:
                pieces.append(_gap(count, like=pieces[0]))
        for name, values in metrics.items():
            if name in self.logged:
                raise BadValueError(
                    f"'{name}' is a metric of the loss, and a callback has logged it. Rename one."
                )
            if name not in self._pieces and rows_before:
                self._pieces[name] = [_gap(rows_before, like=values)]
            self._pieces.setdefault(name, []).append(values)

    def take_logged(self, history: History) -> None:
        """Keeps what a callback has logged in its history."""
        for name, steps in history.logged.items():
            self.logged[name] = list(steps)
            self._pieces[name] = [history[name]]

    @contextlib.contextmanager
    def following_edits(self) -> Iterator[None]:
        """After the block, each layer's statistics are under the path that the layer has then."""
        self._layer_names.note(self._pieces)
        try:
            yield
        finally:
            self._rename(self._layer_names.after_edits(self.steps))

    def _rename(self, names: Mapping[str, str]) -> None:
        others = {name: pieces for name, pieces in self._pieces.items() if name not in names}
        self._pieces = others | {new: self._pieces[old] for old, new in names.items()}
        self.logged = {names.get(name, name): steps for name, steps in self.logged.items()}

    def history(self, is_writable: bool = True) -> History:
        """All that has been logged, in arrays that the caller may keep."""
        arrays = {"loss": np.zeros(0, np.float32)}
        for name, pieces in self._pieces.items():
            pieces[:] = [np.concatenate(pieces)]
            arrays[name] = pieces[0].copy()
            arrays[name].flags.writeable = is_writable
        return History(arrays, self.skipped, self.validated, self.logged)


def _gap(rows: int, like: np.ndarray) -> np.ndarray:
    return np.full((rows, *like.shape[1:]), np.nan, np.float32)


class _Statistic(NamedTuple):
    """What a name such as "grad_norm/3" stands for."""

    kind: str  # such as "grad_norm"
    layer: Callable[[], nnx.Pytree | None]  # a weak reference
    rest: str = ""  # of the path, as that of a parameter in the layer


class _LayerNames:
    """Keeps each layer's statistics, such as "grad_norm/3", under its present path through edits."""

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
