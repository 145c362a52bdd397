"""Which values of a jaxpr carry a derivative, in each direction.

JAX leaves out a derivative that it knows to be zero. A scan has one derivative for all its repeats, so it
would compute such zeros and multiply them by infinities. Repeats that differ here therefore stay apart.

A mask is a set of bits. The bits of a value's *sources* stand for the inputs that it depends on, and those of
its *sinks* for the outputs that it reaches.
"""

import collections
import functools
import operator
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.extend.core import Literal

from layerseq.compiler.packs import rows
from layerseq.packing import FEWEST_REPEATS
from layerseq.upstream import control_flow, jaxprs
from layerseq.upstream.jaxprs import Atom, Body, Equation, Jaxpr
from layerseq.upstream.traces import is_tracer

Masks = tuple[int, ...]


class Seeds(NamedTuple):
    """The masks at the two ends of a jaxpr. A direction without any is not followed."""

    sources: Masks = ()  # of the inputs
    sinks: Masks = ()  # of the outputs
    captured: Masks = ()  # the sources of the constants
    by_inputs: bool = False  # whether a derivative by all the inputs is about to be taken


def for_reverse(jaxpr: Jaxpr, differentiated: int) -> Seeds:
    """For one reverse derivative of the first outputs.

    It needs no sources, since a cotangent that reaches a constant is dropped. With them, the first layer of
    every model would run apart.
    """
    others = len(Body.of(jaxpr).outvars) - differentiated
    return Seeds(sinks=(1,) * differentiated + (0,) * others, by_inputs=True)


def for_forward(jaxpr: Jaxpr) -> Seeds:
    """For one forward derivative along all the inputs."""
    return Seeds(sources=(1,) * len(Body.of(jaxpr).invars), by_inputs=True)


def for_any(jaxpr: Jaxpr, is_state: Sequence[bool] = ()) -> Seeds:
    """For derivatives of any outputs by any inputs and captured tracers, in either direction.

    `is_state` tells which of the last outputs are state, such as running statistics. Those of one type count
    as one, since they end up in one pack.
    """
    body = Body.of(jaxpr)
    tracers = [atom for atom, constant in body.constants.items() if is_tracer(constant)]
    families = _families(body, [*body.invars, *tracers])
    for number, pack in enumerate(rows.by_origin([body.constants[atom] for atom in tracers])):
        families.update({tracers[index]: number for index in pack})
    bits: dict[Hashable, int] = {}
    masks = {atom: bits.setdefault(family, 1 << len(bits)) for atom, family in families.items()}
    sources = tuple(masks[atom] for atom in body.invars)
    captured = tuple(masks.get(atom, 0) for atom in body.constants)
    first_state = len(body.outvars) - len(is_state)
    sink_bits: dict[Hashable, int] = {}
    sinks = []
    for number, atom in enumerate(body.outvars):
        is_pooled = number >= first_state and is_state[number - first_state]
        sinks.append(sink_bits.setdefault(atom.aval if is_pooled else number, 1 << len(sink_bits)))
    return Seeds(sources, tuple(sinks), captured)


def _families(body: Body, atoms: list[Atom]) -> dict[Atom, Hashable]:
    """Many arrays of one type and use are the weights of like layers, and count as one, as a pack does."""
    uses: dict[Atom, Hashable] = {}
    for equation in body.eqns:
        for position, atom in enumerate(equation.invars):
            if type(atom) is not Literal and atom not in uses:
                is_pack = equation.primitive.name == "unstack"
                uses[atom] = atom if is_pack else (atom.aval, equation.primitive, position)
    counts = collections.Counter(uses.get(atom) for atom in atoms if atom in uses)
    families: dict[Atom, Hashable] = {}
    for atom in atoms:
        is_one_of_many = counts[uses.get(atom)] >= FEWEST_REPEATS
        families[atom] = uses[atom] if is_one_of_many else (id(atom),)
    return families


def union(masks: Iterable[int]) -> int:
    """The bits that any of the masks has."""
    return functools.reduce(operator.or_, masks, 0)


def _joined(*lists: Sequence[int]) -> Masks:
    return tuple(map(union, zip(*lists, strict=True)))


@functools.cache
def _is_inexact(dtype: Any) -> bool:
    return dtype is not None and jnp.issubdtype(dtype, jnp.inexact)


def masks_of(atoms: Sequence[Atom], known: dict[Atom, int]) -> Masks:
    """The mask of each variable or literal."""
    return tuple([0 if type(atom) is Literal else known.get(atom, 0) for atom in atoms])


class Dataflow:
    """Follows masks through jaxprs. Without `derivatives`, it follows every dependence."""

    def __init__(self, derivatives: bool = True):
        self._derivatives = derivatives
        # Each entry keeps its jaxpr, and so its id.
        self._through: dict[tuple[int, bool, Masks], tuple[Jaxpr, Masks]] = {}

    def sources(self, body: Body, inputs: Masks, captured: Masks = ()) -> dict[Atom, int]:
        """The sources of the variables that have any."""
        known: dict[Atom, int] = {}
        self._add(known, body.invars, inputs)
        self._add(known, list(body.constants), captured)
        if not known:
            return known
        for equation in body.eqns:
            masks = masks_of(equation.invars, known)
            if any(masks) and not self._stops(equation):
                self._add(known, equation.outvars, self.forward(equation, masks))
                if equation.effects:  # What is written to a reference comes out of it later.
                    written = jaxprs.references_in(equation.invars)
                    self._add(known, written, [union(masks)] * len(written))
        return known

    def sinks(self, body: Body, outputs: Masks) -> dict[Atom, int]:
        """The sinks of the variables that have any."""
        known: dict[Atom, int] = {}
        self._add(known, body.outvars, outputs)
        if not known:
            return known
        for equation in reversed(body.eqns):
            masks = tuple([known.get(atom, 0) for atom in equation.outvars])
            if any(masks) and not self._stops(equation):
                self._add(known, equation.invars, self._backward(equation, masks))
            if equation.effects:
                read_later = union(masks_of(jaxprs.references_in(equation.invars), known))
                self._add(known, equation.invars, [read_later] * len(equation.invars))
        return known

    def inside(self, equation: Equation, sources: Masks, sinks: Masks) -> list[Seeds]:
        """The seeds for each of the equation's `control_flow.bodies_of`."""
        sinks = sinks or (0,) * len(equation.outvars)
        entering = self.entering(equation, sources or (0,) * len(equation.invars))
        leaving = self._leaving(equation, sinks)
        return [Seeds(first, last) for (_, first), (_, last) in zip(entering, leaving, strict=True)]

    def _stops(self, equation: Equation) -> bool:
        return self._derivatives and equation.primitive.name in jaxprs.WITHOUT_DERIVATIVE

    def _add(self, known: dict[Atom, int], atoms: Sequence[Atom], masks: Sequence[int]) -> None:
        for atom, mask in zip(atoms, masks, strict=False):
            if not mask or type(atom) is Literal:
                continue
            if not self._derivatives or _is_inexact(getattr(atom.aval, "dtype", None)):
                known[atom] = known.get(atom, 0) | mask

    def _across(self, jaxpr: Jaxpr, masks: Masks, is_forward: bool) -> Masks:
        """The masks at one end of a jaxpr, for those at the other."""
        key = id(jaxpr), is_forward, masks
        if key not in self._through:
            body = Body.of(jaxpr)
            if is_forward:
                found = masks_of(body.outvars, self.sources(body, masks))
            else:
                found = masks_of(body.invars, self.sinks(body, masks))
            self._through[key] = jaxpr, found
        return self._through[key][1]

    def entering(self, equation: Equation, masks: Masks) -> list[tuple[Jaxpr, Masks]]:
        """Each jaxpr of a call or of control flow, with the sources of its inputs."""
        inside = self._propagated(equation, masks)
        if inside is None or equation.primitive.name in jaxprs.CUSTOM_RULES:
            return []
        return [(jaxpr, tuple(inputs)) for jaxpr, inputs in inside.bodies]

    def _propagated(self, equation: Equation, masks: Masks) -> control_flow.Inside[int] | None:
        # A custom rule may make any output's derivative depend on any input.
        if self._derivatives and equation.primitive.name in jaxprs.CUSTOM_RULES:
            return None
        return control_flow.propagate(
            equation, masks, lambda jaxpr, inputs: self._across(jaxpr, tuple(inputs), True), operator.or_
        )

    def _leaving(self, equation: Equation, masks: Masks) -> list[tuple[Jaxpr, Masks]]:
        """The same jaxprs, with the sinks of their outputs."""
        name, params = equation.primitive.name, equation.params
        if name in jaxprs.PLAIN_CALLS:
            return [(jaxprs.called_by(equation) or params["jaxpr"], masks)]
        if name == "cond":
            return [(branch, masks) for branch in params["branches"]]
        if name not in ("scan", "while"):
            return []
        jaxpr, _, carry = control_flow.loop_parts(equation)
        count = carry.stop - carry.start
        while True:
            grown = _joined(masks[:count], self._across(jaxpr, masks, False)[carry]) + masks[count:]
            if grown == masks:
                break
            masks = grown
        if name == "while":
            return [(params["cond_jaxpr"], (0,)), (jaxpr, masks)]
        return [(jaxpr, masks)]

    def forward(self, equation: Equation, masks: Masks) -> Masks:
        """The sources of an equation's outputs."""
        inside = self._propagated(equation, masks)
        if inside is None:
            return (union(masks),) * len(equation.outvars)
        return tuple(inside.outputs)

    def _backward(self, equation: Equation, masks: Masks) -> Masks:
        """The sinks of an equation's operands."""
        name = equation.primitive.name
        bodies = self._leaving(equation, masks)
        if not bodies:
            return (union(masks),) * len(equation.invars)
        if name not in ("scan", "while"):
            inputs = _joined(*[self._across(jaxpr, outputs, False) for jaxpr, outputs in bodies])
            return (0, *inputs) if name == "cond" else inputs
        jaxpr, skipped, carry = control_flow.loop_parts(equation)
        outputs = bodies[-1][1]
        inputs = self._across(jaxpr, outputs, False)
        carried = outputs[: carry.stop - carry.start]
        return (0,) * skipped + inputs[: carry.start] + carried + inputs[carry.stop :]
