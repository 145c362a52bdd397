"""What an Optax transformation is made of, read from the closures of its functions."""

import functools
import inspect
import re
from collections.abc import Iterator
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any

import jax
import numpy as np
import optax

from layerseq.upstream.functions import captured, is_framework
from layerseq.upstream.packages import package_of

# These treat all parameters alike, whatever their paths and however many there are.
_UNIFORM = (
    optax.add_decayed_weights,
    optax.chain,
    optax.clip,
    optax.clip_by_global_norm,
    optax.identity,
    optax.init_empty_state,
    optax.scale,
    optax.scale_by_adam,
    optax.scale_by_lion,
    optax.scale_by_rms,
    optax.scale_by_schedule,
    optax.scale_by_trust_ratio,
    optax.trace,
    optax.with_extra_args_support,
)
_PLAIN = (type(None), int, float, np.number, np.dtype, type)


INJECTED = frozenset({"InjectHyperparamsState", "InjectStatefulHyperparamsState"})
# They gather gradients over several calls on one clock, which an idle parameter cannot pause.
GATHERING = frozenset({"MultiStepsState", "ApplyEvery"})
# The step counts for bias correction that are not called `count`.
_COUNTERS = frozenset(
    {("ScaleByAdanState", "t"), ("ScaleByAdemamixState", "count_m2"), ("ScaleBySimplifiedAdEMAMixState", "t")}
)
SCHEDULE_FREE = "ScheduleFreeState"
SCHEDULE_FREE_FIELDS = ("b1", "weight_sum", "z")


def evaluation_point(b1: jax.Array, z: jax.Array, weight: jax.Array) -> jax.Array:
    """Where a schedule-free optimizer evaluates one weight. Optax reads only these fields of the state."""
    state: Any = SimpleNamespace(b1=b1, z=z)
    return optax.contrib.schedule_free_eval_params(state, weight)


def is_own_counter(state: Any, field: str) -> bool | None:
    """Whether a field is a step count of each parameter under an odd name; None outside Optax."""
    if package_of(type(state).__module__) != "optax" or field == "inner_state":
        return None
    return (type(state).__name__, field) in _COUNTERS


def without_labels(slot: str) -> str:
    """A slot, with a star for each label of `optax.partition` in it."""
    return re.sub(r"(^|/)inner_states/.*?/inner_state(?=/|$)", r"\1inner_states/*/inner_state", slot)


def keywords(tx: optax.GradientTransformation) -> frozenset[str]:
    """Which of `value`, `grad` and `value_fn` some part of `tx` can take."""
    offered = frozenset({"value", "grad", "value_fn"})
    taken: set[str] = set()
    for part in _parts(tx.update, everything=True):
        if not isinstance(part, FunctionType):
            continue
        parameters = list(inspect.signature(part, follow_wrapped=False).parameters.values())
        # The first three parameters of an update are the updates, the state and the weights.
        taken.update(p.name for i, p in enumerate(parameters) if i > 2 or p.kind is p.KEYWORD_ONLY)
        takes_any = len(parameters) > 2 and parameters[-1].kind is parameters[-1].VAR_KEYWORD
        if takes_any and not is_framework(part):  # Optax's own `**extra_args` only passes them on.
            taken.update(offered)
    return offered & taken


def names(tx: optax.GradientTransformation) -> list[str]:
    """The names of the Optax functions that make up `tx`. Adam and Yogi differ only in these."""
    found = {_maker(part) for part in _parts(tx)} & (vars(optax) | vars(optax.contrib)).keys()
    # A constant rate and a schedule differ in their state already.
    return sorted(found - vars(optax.schedules).keys() - {"chain", "with_extra_args_support"})


def numbers(tx: optax.GradientTransformation) -> list[str]:
    """The numbers that `tx` was made with, such as its rate."""
    return sorted(
        {repr(float(part)) for part in _parts(tx, everything=True) if isinstance(part, float | np.floating)}
    )


def is_uniform(tx: optax.GradientTransformation) -> bool:
    """Whether what `tx` does to one parameter is known to show what it does to all like ones."""
    makers = {maker.__name__ for maker in _UNIFORM}
    parts = _parts(tx.update, skipped=("step_size_fn", "weight_decay"))  # A schedule sees only a count.
    return all(_maker(part) in makers or isinstance(part, _PLAIN) for part in parts)


def _maker(part: Any) -> str:
    """The name of the Optax function that is or made `part`, or an empty string."""
    is_optax = isinstance(part, FunctionType) and part.__module__.startswith("optax.")
    return part.__qualname__.partition(".")[0] if is_optax else ""


def _parts(root: object, skipped: tuple[str, ...] = (), everything: bool = False) -> Iterator[Any]:
    """Optax's functions in a transformation or its update, and all that they capture.

    Tuples and lists are opened. With `everything`, so are a user's functions, methods and partials.
    """
    seen = set()
    pending: list[Any] = [root]
    while pending:
        part = pending.pop()
        if id(part) in seen:
            continue
        seen.add(id(part))
        if isinstance(part, tuple | list):
            pending.extend(part)
            continue
        yield part
        if everything and isinstance(part, MethodType):
            pending.extend([part.__func__, getattr(part.__self__, "__dict__", None)])
        elif everything and isinstance(part, functools.partial):
            pending.extend([part.func, part.args, part.keywords])
        elif _maker(part) or (everything and isinstance(part, FunctionType)):
            pending.extend(value for name, value in captured(part).items() if name not in skipped)
        elif isinstance(part, dict):
            pending.extend(part.values())
