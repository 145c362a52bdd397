"""Computes a plan."""

import collections
import functools
from collections.abc import MutableMapping, Sequence
from typing import Any

import jax
import numpy as np

from layerseq.arrays import Array
from layerseq.compiler.packs import rows
from layerseq.compiler.rolling import remat
from layerseq.compiler.rolling.plans import Checkpoint, Nested, Plan, Scan, Stage, Step, Value, Values
from layerseq.upstream import control_flow, jaxprs

Known = MutableMapping[Value, Any]


def run(plan: Plan, inputs: Sequence[jax.Array]) -> list[jax.Array]:
    """The outputs of the plan's jaxpr."""
    values = plan.values
    known = values.constants | dict(zip(values.inputs, inputs, strict=True))
    _run(plan.stages, values, known)
    return [known[value] for value in values.outputs]


def _run(stages: list[Stage], values: Values, known: Known) -> None:
    for stage in stages:
        if isinstance(stage, Step):
            outputs = _step(stage, [known[value] for value in stage.inputs], values)
            known.update(zip(stage.outputs, outputs, strict=True))
        elif isinstance(stage, Scan):
            _scan(stage, values, known)
        elif isinstance(stage, Checkpoint):
            body = functools.partial(_outputs, stage, values, known)
            outputs = jax.checkpoint(body, policy=remat.policy_of(stage.remat))()
            known.update(zip(stage.outputs, outputs, strict=True))
        else:
            _nested(stage, values, known)


def _step(step: Step, inputs: list[jax.Array], values: Values) -> list[jax.Array]:
    name = step.equation.primitive.name
    if name == "unstack" and step.equation.params["axis"] == 0:
        return rows.unstack(inputs[0])
    if name == "stack" and step.equation.params["axis"] == 0:
        return [jaxprs.with_weak_type(rows.stack(inputs), values.types[step.outputs[0]])]
    return jaxprs.bind(step.equation, inputs)


def _outputs(stage: Checkpoint, values: Values, known: Known) -> list[jax.Array]:
    inner = collections.ChainMap({}, known)
    _run(stage.body, values, inner)
    return [inner[value] for value in stage.outputs]


def _nested(stage: Nested, values: Values, known: Known) -> None:
    bodies = [functools.partial(run, plan) for plan in stage.bodies]
    outputs = control_flow.with_bodies(
        stage.step.equation, bodies, [known[value] for value in stage.step.inputs]
    )
    for value, output in zip(stage.step.outputs, outputs, strict=True):
        known[value] = jaxprs.with_weak_type(output, values.types[value])


def _scan(scan: Scan, values: Values, known: Known) -> None:
    def typed(array: jax.Array, value: Value) -> jax.Array:
        return jaxprs.with_weak_type(array, values.types[value])

    def stacked(column: tuple[Value, ...]) -> Array:
        arrays = [known[value] for value in column]
        if any(isinstance(array, jax.Array) for array in arrays):
            return rows.stack(arrays)
        return np.stack([np.asarray(array, values.types[column[0]].dtype) for array in arrays])

    def body(
        carried: list[list[jax.Array]], row: list[jax.Array]
    ) -> tuple[list[list[jax.Array]], list[jax.Array]]:
        arguments = [*(carry.argument for carry in scan.carries), *scan.rows]
        arrays = [*(recent[0] for recent in carried), *row]
        inner = collections.ChainMap({s: typed(a, s) for s, a in zip(arguments, arrays, strict=True)}, known)
        _run(scan.body, values, inner)
        carried = [
            [*recent[1:], inner[carry.source]] for carry, recent in zip(scan.carries, carried, strict=True)
        ]
        return carried, [inner[value] for value in scan.emitted]

    first = [[known[value] for value in carry.first] for carry in scan.carries]
    packs = list(map(stacked, scan.rows.values()))
    carried, emitted = remat.scan(body, first, packs, scan.repeats, scan.remat)
    for carry, recent in zip(scan.carries, carried, strict=True):
        if carry.argument in scan.last:
            known[scan.last[carry.argument]] = typed(recent[-1], carry.argument)
    for (value, column), pack in zip(scan.emitted.items(), emitted, strict=True):
        known.update(zip(column, rows.unstack(typed(pack, value)), strict=True))
