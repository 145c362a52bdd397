"""Computes a plan."""

import collections
import functools
from collections.abc import MutableMapping, Sequence
from typing import Any

import jax
import numpy as np

from layerseq.packs import rows
from layerseq.rolling import remat
from layerseq.rolling.steps import Checkpoint, Nested, Part, Plan, Scan, Step, Value, Values
from layerseq.upstream import jaxprs

Known = MutableMapping[Value, Any]


def run(plan: Plan, inputs: Sequence[jax.Array]) -> list[jax.Array]:
    """The outputs of the plan's jaxpr."""
    values = plan.values
    known = values.constants | dict(zip(values.inputs, inputs, strict=True))
    _run(plan.parts, values, known)
    return [known[value] for value in values.outputs]


def _run(parts: list[Part], values: Values, known: Known) -> None:
    for part in parts:
        if isinstance(part, Step):
            known.update(zip(part.outputs, _step(part, [known[v] for v in part.inputs], values), strict=True))
        elif isinstance(part, Scan):
            _scan(part, values, known)
        elif isinstance(part, Checkpoint):
            body = functools.partial(_outputs, part, values, known)
            known.update(
                zip(part.outputs, jax.checkpoint(body, policy=remat.policy_of(part.remat))(), strict=True)
            )
        else:
            _nested(part, values, known)


def _step(step: Step, inputs: list[jax.Array], values: Values) -> list[jax.Array]:
    name = step.equation.primitive.name
    if name == "unstack" and step.equation.params["axis"] == 0:
        return rows.unstack(inputs[0])
    if name == "stack" and step.equation.params["axis"] == 0:
        return [jaxprs.with_weak_type(rows.stack(inputs), values.types[step.outputs[0]])]
    return jaxprs.bind(step.equation, inputs)


def _outputs(part: Checkpoint, values: Values, known: Known) -> list[jax.Array]:
    inner = collections.ChainMap({}, known)
    _run(part.body, values, inner)
    return [inner[value] for value in part.outputs]


def _nested(part: Nested, values: Values, known: Known) -> None:
    bodies = [functools.partial(run, plan) for plan in part.bodies]
    outputs = jaxprs.with_bodies(part.step.equation, bodies, [known[value] for value in part.step.inputs])
    for value, output in zip(part.step.outputs, outputs, strict=True):
        known[value] = jaxprs.with_weak_type(output, values.types[value])


def _scan(scan: Scan, values: Values, known: Known) -> None:
    def typed(array: jax.Array, value: Value) -> jax.Array:
        return jaxprs.with_weak_type(array, values.types[value])

    def stacked(column: tuple[Value, ...]) -> jax.Array:
        arrays = [known[value] for value in column]
        if any(isinstance(array, jax.Array) for array in arrays):
            return rows.stack(arrays)
        return np.stack([np.asarray(array, values.types[column[0]].dtype) for array in arrays])

    def body(
        carried: list[list[jax.Array]], row: list[jax.Array]
    ) -> tuple[list[list[jax.Array]], list[jax.Array]]:
        slots = [*(carry.slot for carry in scan.carries), *scan.rows]
        arrays = [*(recent[0] for recent in carried), *row]
        inner = collections.ChainMap({s: typed(a, s) for s, a in zip(slots, arrays, strict=True)}, known)
        _run(scan.body, values, inner)
        carried = [
            [*recent[1:], inner[carry.source]] for carry, recent in zip(scan.carries, carried, strict=True)
        ]
        return carried, [inner[value] for value in scan.emitted]

    first = [[known[value] for value in carry.first] for carry in scan.carries]
    carried, emitted = remat.scan(
        body, first, list(map(stacked, scan.rows.values())), scan.repeats, scan.remat
    )
    for carry, recent in zip(scan.carries, carried, strict=True):
        if carry.slot in scan.last:
            known[scan.last[carry.slot]] = typed(recent[-1], carry.slot)
    for (value, column), pack in zip(scan.emitted.items(), emitted, strict=True):
        known.update(zip(column, rows.unstack(typed(pack, value)), strict=True))
