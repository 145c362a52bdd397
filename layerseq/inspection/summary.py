"""`summary`: a table of every layer."""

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
from layerseq.containers.modes import is_evaluating
from layerseq.containers.tree import Place, tree
from layerseq.graph.graph import Graph
from layerseq.inspection.tables import Tabular
from layerseq.packs.runs import find_runs
from layerseq.probes.observe import Observation, observe

_FEWEST_FOLDED = 3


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
        self.rows = list(rows.values())[1:] or [rows[()]]
        self.total = rows[()].parameters

    def _contents(self) -> tuple[Sequence[str], Sequence[Sequence[str]], str]:
        whole = self._rows[()]
        headers = ["path", "type", "output", "parameters", "gradient", "notes"]
        lines = list(self._lines([[child] for child in self._root.children] or [[self._root]], ()))
        shown = [i for i in range(len(headers)) if i < 4 or any(line[i] for line in lines)]
        caption = f"{whole.type}: {self.total:,} parameters"
        if self._frozen:
            caption += f", {self._frozen:,} frozen"
        return [headers[i] for i in shown], [[line[i] for i in shown] for line in lines], caption

    def _kind(self, place: Place) -> Hashable:
        row = self._rows[place.parts]._replace(path="", gradient_norm=None)
        return row, tuple(map(self._kind, place.children))

    def _lines(self, siblings: list[list[Place]], prefix: paths.Parts) -> Iterator[list[str]]:
        """Each sibling stands for the like places in all repeats of the folded runs above it."""
        kinds = [self._kind(group[0]) for group in siblings]
        runs = {run.start: run for run in find_runs(kinds) if run.repeats >= _FEWEST_FOLDED}
        position = 0
        while position < len(siblings):
            run = runs.get(position)
            period, stop = (run.period, run.stop) if run else (1, position + 1)
            for first in range(position, position + period):
                groups = siblings[first:stop:period]
                start, end = (paths.join(group[0].parts[len(prefix) :]) for group in (groups[0], groups[-1]))
                label = f"{start}..{end.rpartition('/')[2]}" if run else start
                places = [place for group in groups for place in group]
                yield self._line(paths.join((*filter(None, prefix), label)), places)
                children = [
                    list(column) for column in zip(*(place.children for place in places), strict=True)
                ]
                padding = [""] * (len(places[0].parts) - len(prefix) - 1)
                yield from self._lines(children, (*prefix, label, *padding))
            position = stop

    def _line(self, path: str, places: list[Place]) -> list[str]:
        rows = [self._rows[place.parts] for place in places]
        row, times = rows[0], f" x{len(rows)}" if len(rows) > 1 else ""
        norm = "" if row.gradient_norm is None else f"{math.hypot(*(r.gradient_norm or 0 for r in rows)):.3g}"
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
    outputs: dict[paths.Parts, tuple[Any, Any, Any]] = {}

    def note(call: Observation) -> None:
        shape, dtype = getattr(call.output, "shape", None), getattr(call.output, "dtype", None)
        outputs.setdefault(call.parts, (describe(call.output), shape, dtype))

    graph = Graph((model, (x, *inputs), kwargs))
    jax.eval_shape(lambda leaves: observe(note, *graph.copy(leaves)), graph.leaves)

    gradients: dict[int, tuple[float, bool]] = {}
    if tangent is not None:
        found = covered_by(tangent, model)
        for variable, array, used in zip(found.variables, *align(tangent, model, found), strict=True):
            gradients[id(variable)] = _norm(array), bool(jnp.any(used))

    root = tree(model)
    places = list(root.everything())
    held = {place.parts: _variables(place.layer) for place in places}
    holders: Counter[int] = Counter()
    for place in places:
        below = {key for child in place.children for key in held[child.parts]}
        holders.update(held[place.parts].keys() - below)
    rows = {}
    for place in places:
        variables = held[place.parts]
        known = [gradients[key] for key in variables if key in gradients]
        norm = math.hypot(*(norm for norm, _ in known))
        output, shape, dtype = outputs.get(place.parts, (None, None, None))
        rows[place.parts] = Row(
            paths.join(place.parts),
            paths.name_of(place.layer),
            output,
            shape,
            dtype,
            _count(variables.values()),
            bool(variables) and all(map(is_frozen, variables.values())),
            any(holders[key] > 1 for key in variables),
            norm if known else None,
            not any(used for _, used in known) if known else None,
            math.isfinite(norm) if known else None,
            _is_evaluating(place),
        )
    return Summary(root, rows, _count(filter(is_frozen, held[()].values())))


def _norm(array: jax.Array) -> float:
    """The Euclidean norm, scaled so that its squares neither overflow nor vanish."""
    sizes = jnp.abs(array).astype(jnp.promote_types(jnp.abs(array).dtype, jnp.float32))
    largest = float(jnp.max(sizes, initial=0))
    return largest * float(jnp.sqrt(jnp.sum((sizes / largest) ** 2))) if 0 < largest < math.inf else largest


def _is_evaluating(place: Place) -> bool:
    """A layer whose insides are not listed answers for them."""
    inside = [place.layer] if place.children else [node for _, node in paths.walk(place.layer)]
    modes = [mode for mode in map(is_evaluating, inside) if mode is not None]
    return bool(modes) and all(modes)


def _variables(layer: Any) -> dict[int, Any]:
    return {id(v): v for v in Parameters(layer, nnx.Param).variables} if isinstance(layer, nnx.Pytree) else {}


def _count(variables: Iterable[nnx.Variable[Any]]) -> int:
    return sum(math.prod(np.shape(variable.get_raw_value())) for variable in variables)
