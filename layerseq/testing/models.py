"""`sequentials`: a Hypothesis strategy of models."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from layerseq import paths
from layerseq.arrays import PyTree, describe
from layerseq.containers.branches import Parallel
from layerseq.containers.display import brief
from layerseq.containers.merges import first
from layerseq.containers.sequential import Residual, Sequential
from layerseq.errors import BadValueError, require_count
from layerseq.paths import Layer
from layerseq.testing.sites import Site
from layerseq.testing.values import as_jax, random_array, shapes_of

if TYPE_CHECKING:
    from hypothesis.strategies import DrawFn, SearchStrategy

Factory = Callable[..., Layer | None]
# A factory's number; ("tied", that number); or the name of a container, with a list of recipes.
Recipe = int | tuple[str, Any]


def _linear(width: int, rngs: nnx.Rngs, *, dtype: DTypeLike) -> Layer:
    return nnx.Linear(width, width, param_dtype=_for_weights(dtype), rngs=rngs)


def _norm(width: int, rngs: nnx.Rngs, *, dtype: DTypeLike) -> Layer:
    return nnx.LayerNorm(width, epsilon=0.1, param_dtype=_for_weights(dtype), rngs=rngs)


def _for_weights(dtype: DTypeLike) -> DTypeLike:
    """A narrower input gets weights of its own dtype, which keep it narrow."""
    is_narrow = jnp.issubdtype(dtype, jnp.floating) and jnp.dtype(dtype).itemsize < 4
    return dtype if is_narrow else jnp.float32


_DEFAULTS: tuple[Factory, ...] = (_linear, lambda width, rngs: jnp.tanh, _norm)


class Case(NamedTuple):
    """A model and its input. It prints every layer."""

    model: Sequential
    x: jax.Array

    def __repr__(self) -> str:
        lines = "\n".join(_lines("model", self.model, "", {}))
        return f"{lines}\nx: {describe(self.x)}"

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """Hypothesis would print a named tuple field by field."""
        with printer.group(2, "(", ""):
            for line in repr(self).splitlines():
                printer.break_()
                printer.text(line)
        printer.break_()
        printer.text(")")


def _lines(label: object, layer: Layer, path: str, seen: dict[int, str]) -> Iterator[str]:
    if isinstance(layer, nnx.Module) and seen.setdefault(id(layer), path) != path:
        yield f"{label}: tied to '{seen[id(layer)]}'"
    elif isinstance(layer, paths.Container):
        heading = f"{label}: {paths.name_of(layer)}"
        if isinstance(layer, Parallel) and layer.merge is first:
            heading += ", of which only 0 is used"
        yield heading
        for inner_label, inner in zip(paths.labels_of(layer), paths.layers_of(layer), strict=True):
            inner_path = f"{path}/{inner_label}".lstrip("/")
            yield from (f"  {line}" for line in _lines(inner_label, inner, inner_path, seen))
    else:
        yield f"{label}: {brief(layer)}"


def sequentials(
    *factories: Factory | Iterable[Factory],
    shape: "int | Sequence[int] | SearchStrategy[tuple[int, ...]] | None" = None,
    dtype: DTypeLike | None = None,
    min_layers: int = 0,
    max_layers: int = 8,
    widths: Iterable[int] = (2, 3),
    nested: bool = True,
    tied: bool = True,
    unused: bool = True,
) -> "SearchStrategy[tuple[Sequential, jax.Array]]":
    """A Hypothesis strategy of `(model, x)` pairs, which shrinks to a short, flat, narrow model.

    >>> from hypothesis import given, settings
    >>> @settings(max_examples=10)
    ... @given(testing.sequentials(widths=[3]))
    ... def test_the_shape_is_kept(pair):
    ...     model, x = pair
    ...     assert model(x).shape == x.shape
    >>> test_the_shape_is_kept()

    The models have repeated patterns. A failing one is printed with all its layers.

    Args:
        *factories: Functions of `(width, rngs)` that give a layer for an input whose last axis has that size.
            The layer may change the shape. A factory with a keyword-only parameter `shape` or `dtype` gets
            that of the input too, and may give None where it does not fit. The default ones make Linear, tanh
            and LayerNorm.
        shape: The shape of `x`, or a strategy of shapes. By default it is `(3, width)`.
        dtype: The dtype of `x`; JAX's float by default. Integers lie below the size of the last axis.
        min_layers: The fewest layers at the top level, as far as the factories fit.
        max_layers: The most.
        widths: The widths to choose from, without a `shape`.
        nested: Whether there may be containers inside.
        tied: Whether a layer may stand in two places.
        unused: Whether there may be branches whose output is dropped.
    """
    from hypothesis import strategies as st  # An extra, which the checks do not need.

    makers = _flattened(factories) or list(_DEFAULTS)
    sizes = sorted(require_count("each of widths", width) for width in widths)
    if not sizes or require_count("min_layers", min_layers, 0) > require_count("max_layers", max_layers, 0):
        raise BadValueError("sequentials needs at least one width, and min_layers <= max_layers.")
    shapes = st.sampled_from([(3, width) for width in sizes]) if shape is None else shapes_of(shape)
    runs = st.lists(_runs(len(makers), max_layers, nested, tied, unused), max_size=4)

    @st.composite
    def cases(draw: "DrawFn") -> Case:
        recipes = [item for pattern, repeats in draw(runs) for item in pattern * repeats][:max_layers]
        size = draw(shapes)
        seed = draw(st.integers(0, 2**16))
        kind = float if dtype is None else dtype
        x = as_jax(random_array(size, kind, seed, integers=_width_of(size)), kind)
        builder = _Builder(makers, nnx.Rngs(seed))
        layers, output = builder.chain(recipes, jax.ShapeDtypeStruct(x.shape, x.dtype))
        # The factories take turns to fill it up. One that does not fit now may do so after another.
        for number in list(range(len(makers))) * min_layers:
            if len(layers) < min_layers:
                more, output = builder.chain([number] * (min_layers - len(layers)), output)
                layers += more
        return Case(Sequential(layers), x)

    return cases()


def _flattened(factories: Iterable[Factory | Iterable[Factory]]) -> list[Factory]:
    flat: list[Factory] = []
    for item in factories:
        if callable(item):
            flat.append(item)
        else:
            flat.extend(item)
    return flat


def _runs(
    count: int, max_layers: int, nested: bool, tied: bool, unused: bool
) -> "SearchStrategy[tuple[list[Recipe], int]]":
    """A pattern of recipes for so many factories, and how often it is repeated."""
    from hypothesis import strategies as st

    leaf = st.integers(0, count - 1)
    forms = []
    if nested:
        forms += ["sequential", "residual"]
    if unused:
        forms.append("sibling")
    recipe: SearchStrategy[Recipe] = leaf
    if forms:
        for _ in range(2):
            recipe = leaf | st.tuples(st.sampled_from(forms), st.lists(recipe, min_size=1, max_size=2))
    if tied:
        recipe |= st.tuples(st.just("tied"), leaf)
    return st.tuples(st.lists(recipe, min_size=1, max_size=3), st.integers(1, max(1, max_layers // 2)))


def _width_of(shape: tuple[int, ...]) -> int:
    return shape[-1] if shape else 1


class _Builder:
    """Makes layers that fit the shapes which reach them. `x` is always abstract."""

    def __init__(self, factories: list[Factory], rngs: nnx.Rngs):
        self._factories = factories
        self._rngs = rngs
        self._tied: dict[tuple[int, str], tuple[Layer | None, PyTree]] = {}

    def chain(self, recipes: list[Recipe], x: PyTree) -> tuple[list[Layer], PyTree]:
        """The layers of those recipes that fit, and the last one's output."""
        layers = []
        for recipe in recipes:
            layer, x = self._make(recipe, x)
            if layer is not None:
                layers.append(layer)
        return layers, x

    def _make(self, recipe: Recipe, x: PyTree) -> tuple[Layer | None, PyTree]:
        if isinstance(recipe, int):
            return self._from_factory(self._factories[recipe], x)
        form, contents = recipe
        if form == "tied":
            key = contents, describe(x)
            if key not in self._tied:
                self._tied[key] = self._make(contents, x)
            return self._tied[key]
        layers, y = self.chain(contents, x)
        if form == "sibling":
            others, _ = self.chain(contents, x)
            return Parallel(Sequential(layers), Sequential(others), merge=first), y
        if form == "residual" and describe(y) == describe(x) and self._is_float(x):
            return Residual(layers), y
        return Sequential(layers), y

    def _is_float(self, x: PyTree) -> bool:
        return all(jnp.issubdtype(leaf.dtype, jnp.inexact) for leaf in jax.tree.leaves(x))

    def _from_factory(self, factory: Factory, x: PyTree) -> tuple[Layer | None, PyTree]:
        leaf = jax.tree.leaves(x)[0]
        offered = {"shape": leaf.shape, "dtype": leaf.dtype}
        keywords = {}
        for name, parameter in inspect.signature(factory).parameters.items():
            is_required = parameter.kind is parameter.KEYWORD_ONLY and parameter.default is parameter.empty
            if is_required and name in offered:
                keywords[name] = offered[name]
        layer = factory(_width_of(leaf.shape), self._rngs, **keywords)
        if layer is None:
            return None, x
        try:
            return layer, jax.eval_shape(lambda x: Site((), layer, (x,), {}).output(), x)
        except Exception:  # It may need values or a keyword. If it is broken, that is for the test to find.
            return layer, x
