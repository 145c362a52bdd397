"""`Log`: collects one member's history, and stops the member when it diverges."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from layerseq.errors import BadValueError, DivergenceError
from layerseq.training.run.history import History
from layerseq.training.run.layer_names import LayerNames
from layerseq.training.step.member import Member
from layerseq.training.step.metrics import IDLE, by_name

_MOST_SKIPS = 100


class Log:
    """What has happened to `member` in a run. With `skips`, it goes on after a step that is not finite."""

    def __init__(self, member: Member, skips: bool):
        self.member = member
        self.steps = 0
        self.skipped: list[int] = []
        self.validated: list[int] = []
        self.paused_at = 0  # its position at the last pause that was completed
        self.has_ended = False  # by a callback, or by divergence
        self.is_idle = True  # whether no step has used a parameter that trains
        self.last_loss = np.nan
        self.error: DivergenceError | None = None
        self._skips = skips
        self._pieces: dict[str, list[np.ndarray]] = {}
        self.logged: dict[str, list[int]] = {}  # for what callbacks have logged, the steps before each value
        self._layer_names = LayerNames(member.model)

    @property
    def position(self) -> int:
        """How many of the run's batches the member has had."""
        return self.steps + len(self.skipped)

    @property
    def first_loss(self) -> float:
        """The loss of the run's first step, or zero."""
        for piece in self._pieces.get("loss", ()):
            if len(piece):
                return float(piece[0])
        return 0.0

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
        self.is_idle = False
        self.skipped = list(skipped)
        self.validated = list(validated)
        self.logged = {name: list(map(int, steps)) for name, steps in logged.items()}

    def add_steps(self, metrics: Mapping[str, np.ndarray], is_finite: bool) -> None:
        """Appends some steps' loss and metrics. Unless it `is_finite`, the last step was not applied."""
        self.is_idle &= IDLE in metrics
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
