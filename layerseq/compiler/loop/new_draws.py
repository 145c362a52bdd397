"""Gives a model's random streams other keys for one pass, without touching the model or its trace."""

import jax
import numpy as np
from flax import nnx

from layerseq.compiler.loop.model_arrays import Ready
from layerseq.upstream import jaxprs
from layerseq.upstream.jaxprs import Equation


def new_keys(ready: Ready, seed: np.ndarray) -> dict[int, jax.Array]:
    """A new array for each group of the state that has the keys of streams; none if the step cannot draw."""
    program, state = ready.trace.program, ready.traced.state
    if not program.variant("draws", lambda: jaxprs.contains(program.jaxpr, _is_random)):
        return {}
    groups = [number for number in range(len(state.groups)) if isinstance(state.owner_of(number), nnx.RngKey)]
    keys = _folded([ready.arrays[number] for number in groups], seed)
    return dict(zip(groups, keys, strict=True))


def _is_random(equation: Equation) -> bool:
    return equation.primitive.name.startswith("random_")


@jax.jit
def _folded(groups: list[jax.Array], seed: jax.Array) -> list[jax.Array]:
    def fold(key: jax.Array) -> jax.Array:
        return jax.random.fold_in(jax.random.fold_in(key, seed[0]), seed[1])

    return [jax.vmap(fold)(keys.reshape(-1)).reshape(keys.shape) for keys in groups]
