"""`summary`: a table of every layer, with repeats folded into one line so that a deep model fits a screen."""

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from layerseq import paths
from layerseq.arrays import PyTree, describe
from layerseq.autodiff.parameters import align, covered_by
from layerseq.autodiff.structure import Parameters, is_frozen
from layerseq.compiler import Graph
from layerseq.containers.modes import is_evaluating
from layerseq.containers.tree import Place, tree
from layerseq.inspection.observe import Observation, observe
from layerseq.inspection.tables import Tabular
from layerseq.packing import find_runs

_FEWEST_FOLDED = 3
_HEADERS = ("path", "type", "output", "parameters", "gradient", "notes")
_HIDDEN_IF_EMPTY = ("gradient", "notes")

_Variables = dict[int, nnx.Variable[Any]]  # by id


class Row(NamedTuple):
    """One layer. The three fields about gradients are None without a tangent, or without parameters."""

    path: str
    type: str
    output: str | None  # None if the layer was not called
    shape: tuple[int, ...] | None  # None also if the output is not one array
    dtype: Any
    parameters: int
    frozen: bool
    tied: bool
    gradient_norm: float | None
    unused: bool | None
    finite: bool | None
    evaluating: bool = False  # whether it is in eval mode, where that makes a difference


class Summary(Tabular):
    """Prints as a table, with like runs folded. `rows` has every layer, and `total` the parameter count."""

    def __init__(self, root: Place, rows: dict[paths.Parts, Row], frozen: int):
        self._root, self._rows, self._frozen = root, rows, frozen
        whole, *layers = rows.values()
        self.rows = layers or [whole]  # A model without layers is listed itself.
        self.total = whole.parameters

    def _contents(self) -> tuple[Sequence[str], Sequence[Sequence[str]], str]:
        whole = self._rows[()]
        outermost = self._root.children or [self._root]
        lines = list(self._lines([[place] for place in outermost], ()))
        shown = []
        for column, header in enumerate(_HEADERS):
            if header not in _HIDDEN_IF_EMPTY or any(line[column] for line in lines):
                shown.append(column)
        caption = f"{whole.type}: {self.total:,} parameters"
        if self._frozen:
            caption += f", {self._frozen:,} frozen"
        headers = [_HEADERS[column] for column in shown]
        return headers, [[line[column] for column in shown] for line in lines], caption

    def _kind(self, place: Place) -> Hashable:
        """What two layers must share to be folded into one line."""
        row = self._rows[place.parts]._replace(path="", gradient_norm=None)
        return row, tuple(map(self._kind, place.children))

    def _lines(self, siblings: list[list[Place]], prefix: paths.Parts) -> Iterator[list[str]]:
        """Each sibling stands for the like places in all repeats of the folded runs above it."""
        kinds = [self._kind(group[0]) for group in siblings]
        runs = {run.start: run for run in find_runs(kinds) if run.repeats >= _FEWEST_FOLDED}
        position = 0
        while position < len(siblings):
            run = runs.get(position)
            if run is None:
                yield from self._folded([siblings[position]], prefix)
                position += 1
                continue
            for first in range(run.start, run.start + run.period):
                yield from self._folded(siblings[first : run.stop : run.period], prefix)
            position = run.stop

    def _folded(self, repeats: list[list[Place]], prefix: paths.Parts) -> Iterator[list[str]]:
        """One line for these like siblings, and then the lines of the layers in them."""
        label = paths.join(repeats[0][0].parts[len(prefix) :])
        if len(repeats) > 1:
            last = paths.join(repeats[-1][0].parts)
            label += f"..{last.rpartition('/')[2]}"
        places = [place for repeat in repeats for place in repeat]
        yield self._line(paths.join((*filter(None, prefix), label)), places)
        children = zip(*(place.children for place in places), strict=True)
        # A label may span several parts of a path. Blanks keep the prefix as long as the path.
        padding = [""] * (len(places[0].parts) - len(prefix) - 1)
        yield from self._lines([list(alike) for alike in children], (*prefix, label, *padding))

    def _line(self, path: str, places: list[Place]) -> list[str]:
        rows = [self._rows[place.parts] for place in places]
        row = rows[0]
        times = f" x{len(rows)}" if len(rows) > 1 else ""
        norm = ""
        if row.gradient_norm is not None:
            joint_norm = math.hypot(*(each.gradient_norm or 0 for each in rows))
            norm = f"{joint_norm:.3g}"
        marks = {
            "frozen": row.frozen,
            "tied": row.tied,
            "eval": row.evaluating,
            "unused": row.unused,
            "NOT FINITE": row.finite is False,
        }
        notes = ", ".join(mark for mark, applies in marks.items() if applies)
        count = f"{row.parameters:,}" if row.parameters else ""
        return [path, row.type + times, row.output or "not called", count, norm, notes]


def summary(
    model: nnx.Module, x: PyTree, *inputs: Any, tangent: Mapping[str, Any] | None = None, **kwargs: Any
) -> Summary:
    """A table of every layer: path, type, output and parameters. It uses shapes only, and changes nothing.

    >>> ls.summary(ls.mlp([2, 4, 1], rngs=nnx.Rngs(0)), jnp.ones((5, 2))).rows[0].shape
    (5, 4)

    Args:
        model: A callable NNX module.
        x: Its input. Only shapes and dtypes are used.
        *inputs: Further positional inputs.
        tangent: A gradient. The table then has its norms, and marks those that are unused or not finite.
        **kwargs: Keywords for the call.

    Returns:
        A table. `total` is the parameter count, and its `rows` have `path`, `type`, `output`, `shape`,
        `dtype`, `parameters`, `frozen`, `tied`, `gradient_norm`, `unused`, `finite` and `evaluating`.
    """
    outputs = _outputs(model, (x, *inputs), kwargs)
    gradients = {} if tangent is None else _gradients(model, tangent)
    root = tree(model)
    places = list(root.everything())
    held = {place.parts: _variables(place.layer) for place in places}
    tied = _tied(places, held)
    rows = {}
    for place in places:
        variables = held[place.parts]
        output = outputs.get(place.parts, _NOT_CALLED)
        known = [gradients[key] for key in variables if key in gradients]
        norm = unused = finite = None
        if known:
            norm = math.hypot(*(gradient.norm for gradient in known))
            unused = not any(gradient.is_used for gradient in known)
            finite = math.isfinite(norm)
        rows[place.parts] = Row(
            path=paths.join(place.parts),
            type=paths.name_of(place.layer),
            output=output.text,
            shape=output.shape,
            dtype=output.dtype,
            parameters=_count(variables.values()),
            frozen=bool(variables) and all(map(is_frozen, variables.values())),
            tied=not tied.isdisjoint(variables),
            gradient_norm=norm,
            unused=unused,
            finite=finite,
            evaluating=_is_evaluating(place),
        )
    return Summary(root, rows, _count(filter(is_frozen, held[()].values())))


class _Output(NamedTuple):
    text: str | None
    shape: tuple[int, ...] | None
    dtype: np.dtype | None


_NOT_CALLED = _Output(None, None, None)


def _outputs(model: nnx.Module, args: tuple[Any, ...], kwargs: paths.Keywords) -> dict[paths.Parts, _Output]:
    """What each layer gives at its first call, from an abstract call of a copy."""
    outputs: dict[paths.Parts, _Output] = {}

    def note(call: Observation) -> None:
        shape = getattr(call.output, "shape", None)
        dtype = getattr(call.output, "dtype", None)
        outputs.setdefault(call.parts, _Output(describe(call.output), shape, dtype))

    graph = Graph((model, args, kwargs))
    jax.eval_shape(lambda leaves: observe(note, *graph.copy(leaves)), graph.leaves)
    return outputs


class _Gradient(NamedTuple):
    norm: float
    is_used: bool


def _gradients(model: nnx.Module, tangent: Mapping[str, Any]) -> dict[int, _Gradient]:
    """The tangent's entries, by the ids of their Variables."""
    found = covered_by(tangent, model)
    arrays, flags = align(tangent, model, found)
    gradients = {}
    for variable, array, used in zip(found.variables, arrays, flags, strict=True):
        gradients[id(variable)] = _Gradient(_norm(array), bool(jnp.any(used)))
    return gradients


def _tied(places: list[Place], held: Mapping[paths.Parts, _Variables]) -> set[int]:
    """The ids of the Variables that several places hold themselves, and not just through a layer in them."""
    holders: Counter[int] = Counter()
    for place in places:
        below = {key for child in place.children for key in held[child.parts]}
        holders.update(held[place.parts].keys() - below)
    return {key for key, count in holders.items() if count > 1}


def _norm(array: jax.Array) -> float:
    """The Euclidean norm, scaled so that its squares neither overflow nor vanish."""
    sizes = jnp.abs(array).astype(jnp.promote_types(jnp.abs(array).dtype, jnp.float32))
    largest = float(jnp.max(sizes, initial=0))
    if largest == 0 or not math.isfinite(largest):
        return largest
    return largest * float(jnp.sqrt(jnp.sum((sizes / largest) ** 2)))


def _is_evaluating(place: Place) -> bool:
    """Whether a layer is in eval mode. If its sublayers have no rows, their modes count as its own."""
    inside = [place.layer] if place.children else [node for _, node in paths.walk(place.layer)]
    modes = [mode for mode in map(is_evaluating, inside) if mode is not None]
    return bool(modes) and all(modes)


def _variables(layer: object) -> _Variables:
    if not isinstance(layer, nnx.Pytree):
        return {}
    return {id(variable): variable for variable in Parameters(layer, nnx.Param).variables}


def _count(variables: Iterable[nnx.Variable[Any]]) -> int:
    return sum(math.prod(np.shape(variable.get_raw_value())) for variable in variables)
