"""Hypothesis strategies of inputs and of models, for the cases that tests written by hand leave out.

Hypothesis is an extra, so it is imported inside the functions: the checks work without it.
"""

import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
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

if TYPE_CHECKING:
    from hypothesis.strategies import DrawFn, SearchStrategy

ShapeOrStrategy: TypeAlias = "int | Sequence[int] | SearchStrategy[tuple[int, ...]]"

# exp overflows in float32 from 89, and a square underflows below 1e-19.
_FACTORS = (1e2, 1e4, 1e-6, 1e-20)
_SPECIAL_VALUES = (0.0, 1.0, -1.0)
_MOST_EDITS = 3
_INTEGERS = 4


def inputs(shape: ShapeOrStrategy, dtype: DTypeLike = float) -> "SearchStrategy[jax.Array]":
    """A Hypothesis strategy of finite arrays that favours zero rows, ties, and large and tiny values.

    >>> import hypothesis
    >>> x = hypothesis.find(testing.inputs((2, 3)), lambda x: not x.any(-1).all())
    >>> x[0].tolist()
    [0.0, 0.0, 0.0]

    A row lies along the last axis. A failure shrinks to normal draws with the fewest such changes.

    Args:
        shape: A shape, or a strategy of shapes.
        dtype: Any dtype of JAX. Integers lie from 0 to 3, so that they can serve as ids.
    """
    from hypothesis import strategies as st  # An extra, which the checks do not need.

    shapes = _shapes_of(shape)

    @st.composite
    def arrays(draw: "DrawFn") -> jax.Array:
        size = draw(shapes)
        array = _random_array(size, dtype, draw(st.integers(0, 2**16)), _INTEGERS)
        if array.size:
            rows = array.reshape(-1, size[-1] if size else 1)
            for _ in range(draw(st.integers(0, _MOST_EDITS))):
                _edit(draw, rows)
        return _as_jax(array, dtype)

    return arrays()


def _edit(draw: "DrawFn", rows: np.ndarray) -> None:
    """One change, in place."""
    from hypothesis import strategies as st

    kinds = ["zero row", "tie", "constant row", "equal rows", "special value", "all zero"]
    has_floats = rows.dtype.kind in "fc"
    if has_floats:
        kinds += ["scaled row", "all scaled"]
    kind = draw(st.sampled_from(kinds))
    row = draw(st.integers(0, len(rows) - 1))
    if kind == "zero row":
        rows[row] = 0
    elif kind == "tie":  # for the largest, which is what pooling and softmax look at
        rows[row, rows[row].argmin()] = rows[row].max()
    elif kind == "constant row":
        rows[row] = rows[row, 0]
    elif kind == "equal rows":
        rows[:] = rows[row]
    elif kind == "special value":
        value = draw(st.sampled_from(_SPECIAL_VALUES))
        if not has_floats:  # Integers may serve as ids.
            value = abs(value)
        column = draw(st.integers(0, rows.shape[1] - 1))
        rows[row, column] = value
    elif kind == "all zero":
        rows[:] = 0
    else:
        part = rows[row] if kind == "scaled row" else rows
        factor = draw(st.sampled_from(_FACTORS))
        part *= factor / max(1, np.abs(part).max() / 10)  # Two edits must not multiply to a huge number.


def _shapes_of(shape: ShapeOrStrategy) -> "SearchStrategy[tuple[int, ...]]":
    """The strategy for an argument that is a shape or a strategy."""
    from hypothesis import strategies as st

    if isinstance(shape, st.SearchStrategy):
        return shape
    sizes = shape if isinstance(shape, Sequence) else [shape]
    return st.just(tuple(require_count("each size in shape", size, 0) for size in sizes))


def _random_array(shape: tuple[int, ...], dtype: DTypeLike, seed: int, integers: int) -> np.ndarray:
    """Normal draws, or integers below `integers`, in NumPy's widest dtype of that kind."""
    random = np.random.default_rng(seed)
    if jnp.issubdtype(dtype, jnp.complexfloating):
        return np.asarray(random.normal(size=shape) + 1j * random.normal(size=shape))
    if jnp.issubdtype(dtype, jnp.floating):
        return np.asarray(random.normal(size=shape))
    return np.asarray(random.integers(2 if np.dtype(dtype) == bool else integers, size=shape))


def _as_jax(array: np.ndarray, dtype: DTypeLike) -> jax.Array:
    """`array` in the dtype that JAX takes for `dtype`, and still finite."""
    dtype = jax.dtypes.canonicalize_dtype(dtype)
    if jnp.issubdtype(dtype, jnp.floating):
        largest = float(jnp.finfo(dtype).max)
        array = np.clip(array, -largest, largest)
    return jnp.asarray(array.astype(dtype))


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
    shapes = st.sampled_from([(3, width) for width in sizes]) if shape is None else _shapes_of(shape)
    runs = st.lists(_runs(len(makers), max_layers, nested, tied, unused), max_size=4)

    @st.composite
    def cases(draw: "DrawFn") -> Case:
        recipes = [item for pattern, repeats in draw(runs) for item in pattern * repeats][:max_layers]
        size = draw(shapes)
        seed = draw(st.integers(0, 2**16))
        kind = float if dtype is None else dtype
        x = _as_jax(_random_array(size, kind, seed, integers=_width_of(size)), kind)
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
        available = {"shape": leaf.shape, "dtype": leaf.dtype}
        keywords = {}
        for name, parameter in inspect.signature(factory).parameters.items():
            is_required = parameter.kind is parameter.KEYWORD_ONLY and parameter.default is parameter.empty
            if is_required and name in available:
                keywords[name] = available[name]
        layer = factory(_width_of(leaf.shape), self._rngs, **keywords)
        if layer is None:
            return None, x
        try:
            return layer, jax.eval_shape(lambda x: Site((), layer, (x,), {}).undone(Site.call), x)
        except Exception:
            # The user's layer may need values or a keyword. If it is broken, that is for the test to find.
            return layer, x
