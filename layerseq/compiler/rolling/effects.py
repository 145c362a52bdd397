"""What keeps a loop with effects or references out of a scan.

When JAX differentiates a scan, it moves all that is the same in every repeat in front of it. That includes
callbacks and new references, which then happen once.
"""

from collections.abc import Sequence

from layerseq.compiler.rolling.flow import Dataflow, Masks, masks_of, union
from layerseq.compiler.rolling.plans import Scan, Step, Values
from layerseq.compiler.rolling.tokens import Tokens
from layerseq.upstream import jaxprs
from layerseq.upstream.custom_rules import rule_of
from layerseq.upstream.jaxprs import Body, Equation, Jaxpr


class EffectRules:
    """Answers for the steps of one trace, whose derivative rules `tokens` has read."""

    def __init__(self, tokens: Tokens):
        self._tokens = tokens
        self._flow = Dataflow(derivatives=False)

    def obstacle(self, scan: Scan, steps: Sequence[Step], values: Values, order: int) -> str | None:
        """Why a scan of these steps would not do what the loop does, or None."""
        arguments = [*(carry.argument for carry in scan.carries), *scan.rows]
        if any(jaxprs.is_reference(values.types[value]) for value in (*arguments, *scan.emitted)):
            return "a scan cannot stack or carry a jax.Ref"
        if not order or not any(self._has(step.equation, callbacks=True) for step in steps):
            return None
        varying = dict.fromkeys(arguments, 1)
        for step in steps:
            masks = tuple(varying.get(value, 0) for value in step.inputs)
            hoisted = self._hoisted(step.equation, masks)
            if hoisted:
                return (
                    f"the gradient of a scan would run its {hoisted} only once, "
                    "as no operand of that differs between repeats"
                )
            varying.update(zip(step.outputs, self._flow.forward(step.equation, masks), strict=True))
        return None

    def can_recompute(self, steps: Sequence[Step]) -> bool:
        """Whether the steps may go into a `jax.checkpoint`."""
        return not any(s.equation.effects or self._has(s.equation, callbacks=False) for s in steps)

    def _has(self, equation: Equation, callbacks: bool) -> bool:
        """Whether an equation or a rule in it has an effect; with `callbacks`, a pure callback counts."""
        if jaxprs.has_effect(equation) or (callbacks and jaxprs.is_callback(equation)):
            return True
        if equation.primitive.name == "pallas_call":  # A kernel's references are its own.
            return False
        inner = jaxprs.jaxprs_in(equation)
        rule, traced = rule_of(equation), self._tokens.traced_rule(equation)
        if rule:
            inner = [rule.primal]
        if traced:
            inner.append(traced.jaxpr)
        return any(self._has(e, callbacks) for jaxpr in inner for e in jaxpr.eqns)

    def _hoisted(self, equation: Equation, masks: Masks) -> str | None:
        """The name of an effect in an equation that none of the operands with a mask reaches."""
        if not self._has(equation, callbacks=True):
            return None
        bodies = self._flow.entering(equation, masks) or self._rule_bodies(equation, masks)
        if bodies:
            return next(filter(None, (self._hoisted_in(*body) for body in bodies)), None)
        if union(masks) and not jaxprs.jaxprs_in(equation):
            return None
        if jaxprs.references_in([*equation.invars, *equation.outvars]):
            return f"{equation.primitive.name} of a jax.Ref"
        return equation.primitive.name

    def _rule_bodies(self, equation: Equation, masks: Masks) -> list[tuple[Jaxpr, Masks]]:
        rule, traced = rule_of(equation), self._tokens.traced_rule(equation)
        if rule is None:
            return []
        bodies = [(rule.primal, masks)]
        if traced:
            directions = tuple(masks[index] for index in traced.free)
            cotangents = (1,) * (len(Body.of(traced.jaxpr).invars) - len(masks) - len(directions))
            bodies.append((traced.jaxpr, masks + directions + cotangents))
        return bodies

    def _hoisted_in(self, jaxpr: Jaxpr, masks: Masks) -> str | None:
        body = Body.of(jaxpr)
        # Only a value counts. A write to a reference does not keep the `new_ref` before it in the loop.
        known = dict(zip(body.invars, masks, strict=False))
        for equation in body.eqns:
            operands = masks_of(equation.invars, known)
            hoisted = self._hoisted(equation, operands)
            if hoisted:
                return hoisted
            known.update(zip(equation.outvars, self._flow.forward(equation, operands), strict=True))
        return None
