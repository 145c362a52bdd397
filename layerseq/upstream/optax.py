"""What an Optax transformation is made of, read from the closures of its functions."""

from collections.abc import Iterator
from types import FunctionType
from typing import Any

import numpy as np
import optax

from layerseq.functions import captured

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


def names(tx: Any) -> list[str]:
    """The names of the Optax functions that make up `tx`. Adam and Yogi differ only in these."""
    found = {_maker(part) for part in _parts(tx)} & (vars(optax) | vars(optax.contrib)).keys()
    # A constant rate and a schedule differ in their state already.
    return sorted(found - vars(optax.schedules).keys() - {"chain", "with_extra_args_support"})


def is_uniform(tx: Any) -> bool:
    """Whether what `tx` does to one parameter is known to show what it does to all like ones."""
    makers = {maker.__name__ for maker in _UNIFORM}
    parts = _parts(tx.update, skipped=("step_size_fn", "weight_decay"))  # A schedule sees only a count.
    return all(_maker(part) in makers or isinstance(part, _PLAIN) for part in parts)


def _maker(part: Any) -> str:
    """The name of the Optax function that is or made `part`, or an empty string."""
    is_optax = isinstance(part, FunctionType) and part.__module__.startswith("optax.")
    return part.__qualname__.partition(".")[0] if is_optax else ""


def _parts(tx: Any, skipped: tuple[str, ...] = ()) -> Iterator[Any]:
    """Optax's functions in `tx` and all that they capture, with tuples and lists opened."""
    seen, pending = set(), [tx]
    while pending:
        part = pending.pop()
        if id(part) in seen:
            continue
        seen.add(id(part))
        if isinstance(part, tuple | list):
            pending.extend(part)
            continue
        yield part
        if _maker(part):
            pending.extend(value for name, value in captured(part).items() if name not in skipped)
        elif isinstance(part, dict):
            pending.extend(part.values())
