"""`sequentials`: a Hypothesis strategy of models."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np
from flax import nnx

from layerseq.containers.branches import Parallel
from layerseq.containers.sequential import Residual, Sequential
from layerseq.errors import BadValueError, require_count

if TYPE_CHECKING:
    from hypothesis.strategies import SearchStrategy

Factory = Callable[[int, nnx.Rngs], Any]

_DEFAULTS: tuple[Factory, ...] = (
    lambda width, rngs: nnx.Linear(width, width, rngs=rngs),
    lambda width, rngs: jnp.tanh,
    lambda width, rngs: nnx.LayerNorm(width, epsilon=0.1, rngs=rngs),
)


def first(outputs: tuple[Any, ...]) -> Any:
    """A merge that drops all branches but the first, which leaves them unused."""
    return outputs[0]


def sequentials(
    *factories: Factory | Iterable[Factory],
    min_layers: int = 0,
    max_layers: int = 8,
    widths: Iterable[int] = (2, 3),
    nested: bool = True,
    tied: bool = True,
    unused: bool = True,
) -> "SearchStrategy[tuple[Sequential, Any]]":
    """A Hypothesis strategy of `(model, x)` pairs, which shrinks to a short, flat, narrow model.

    >>> from hypothesis import given, settings
    >>> @settings(max_examples=10)
    ... @given(testing.sequentials(widths=[3]))
    ... def test_the_shape_is_kept(pair):
    ...     model, x = pair
    ...     assert model(x).shape == x.shape
    >>> test_the_shape_is_kept()

    The models have repeated patterns, and `x` has the shape `(3, width)`.

    Args:
        *factories: Functions of `(width, rngs)` that give a layer which keeps the width. The default ones
            make Linear, tanh and LayerNorm.
        min_layers: The fewest layers at the top level.
        max_layers: The most.
        widths: The widths to choose from.
        nested: Whether there may be containers inside.
        tied: Whether a layer may stand in two places.
        unused: Whether there may be branches whose output is dropped.
    """
    from hypothesis import strategies as st  # An extra, which check_gradients does not need.

    makers = [f for item in factories for f in ([item] if callable(item) else item)] or list(_DEFAULTS)
    sizes = sorted(require_count("each of widths", width) for width in widths)
    if not sizes or require_count("min_layers", min_layers, 0) > require_count("max_layers", max_layers, 0):
        raise BadValueError("sequentials needs at least one width, and min_layers <= max_layers.")

    # A recipe is a factory's number, or a pair of a form and its contents.
    leaf = st.integers(0, len(makers) - 1)
    forms = ["sequential", "residual"] * nested + ["sibling"] * unused
    recipe: Any = leaf
    for _ in range(2 * bool(forms)):
        recipe = leaf | st.tuples(st.sampled_from(forms), st.lists(recipe, min_size=1, max_size=2))
    if tied:
        recipe |= st.tuples(st.just("tied"), leaf)
    run = st.tuples(st.lists(recipe, min_size=1, max_size=3), st.integers(1, max(1, max_layers // 2)))

    def build(runs: list[tuple[list[Any], int]], width: int, seed: int) -> tuple[Sequential, Any]:
        rngs, shared = nnx.Rngs(seed), {}

        def make(recipe: Any) -> Any:
            if isinstance(recipe, int):
                return makers[recipe](width, rngs)
            form, contents = recipe
            if form == "tied":
                if contents not in shared:
                    shared[contents] = make(contents)
                return shared[contents]
            layers = [make(item) for item in contents]
            if form == "sibling":
                return Parallel(
                    Sequential(layers), Sequential([make(item) for item in contents]), merge=first
                )
            return Residual(layers) if form == "residual" else Sequential(layers)

        recipes = [item for pattern, repeats in runs for item in pattern * repeats][:max_layers]
        model = Sequential([make(item) for item in recipes + [0] * (min_layers - len(recipes))])
        return model, jnp.asarray(np.random.default_rng(seed).normal(size=(3, width)), float)

    return st.builds(build, st.lists(run, max_size=4), st.sampled_from(sizes), st.integers(0, 2**16))
