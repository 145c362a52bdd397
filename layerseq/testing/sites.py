"""A call site: one layer with the arguments that it gets inside a model.

To name the layer that is at fault, a check must run each layer alone, on the inputs that it really gets,
and leave the user's model as it was.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from layerseq import paths
from layerseq.arrays import Leaf, PyTree, is_inexact
from layerseq.compiler import Graph, Loan
from layerseq.containers.tree import tree
from layerseq.inspection.observe import Observation, observe
from layerseq.inspection.taps import Tapped
from layerseq.paths import Keywords, Layer
from layerseq.upstream.traces import is_tracer

Result = TypeVar("Result")
# What JAX raises when Python asks a tracer for its value.
NEEDS_VALUES = (jax.errors.JAXTypeError, jax.errors.JAXIndexError)


class Site(NamedTuple):
    """A call of a layer. Its objects are the user's own, so call them only in `undone` or on a `copy`."""

    parts: paths.Parts
    layer: Layer
    args: tuple[Any, ...]
    kwargs: Keywords
    # The skipped layers inside it, by relative path. Each gives its recorded output, or ones if it has none.
    constants: Mapping[str, PyTree] = {}

    @property
    def name(self) -> str:
        """How an error names the layer."""
        name = paths.name_of(self.layer)
        if self.parts:
            return f"layer '{paths.join(self.parts)}' ({name})"
        if isinstance(self.layer, nnx.Module):
            return f"the model ({name})"
        return f"the function ({name})"

    def graph(self) -> Graph:
        """All that the call can reach."""
        return Graph((self.layer, self.args, self.kwargs), skip_data=True)

    def call(self) -> PyTree:
        """The layer's output. It changes the layer as any call does."""
        if not self.constants:
            return self.layer(*self.args, **self.kwargs)
        hooks = {path: functools.partial(_constant, seen) for path, seen in self.constants.items()}
        assert isinstance(self.layer, nnx.Module)
        return Tapped(self.layer, hooks)(*self.args, **self.kwargs)

    def copy(self) -> "Site":
        """The same call on a copy of the layer and of the modules among its arguments."""
        layer, args, kwargs = self.graph().copy()
        return self._replace(layer=layer, args=args, kwargs=kwargs)

    def undone(self, function: Callable[["Site"], Result]) -> Result:
        """`function(self)`, with all that it does to modules and Variables undone."""
        with Loan(self.graph()):
            return function(self)

    def output(self) -> PyTree:
        """The layer's output. Nothing changes."""
        return self.undone(Site.call)

    def inputs(self) -> dict[str, Any]:
        """The leaves of the arguments, by their names in an error, such as "its keyword 'mask'"."""
        found = {}
        for keys, leaf in jax.tree.leaves_with_path((self.args, self.kwargs), is_leaf=paths.is_node):
            _, label, *inner = map(paths.key_part, keys)
            if isinstance(label, str):
                name = f"its keyword '{label}'"
            elif len(self.args) == 1:
                name = "its input"
            else:
                name = f"its input {label}"
            if inner:
                name += f" at '{paths.join(inner)}'"
            found[name] = leaf
        return found

    def with_inputs(self, new: Mapping[str, Any]) -> "Site":
        """The call with other values for some of its `inputs`."""
        structure = jax.tree.structure((self.args, self.kwargs), is_leaf=paths.is_node)
        args, kwargs = jax.tree.unflatten(structure, list((self.inputs() | dict(new)).values()))
        return self._replace(args=args, kwargs=kwargs)

    def float_inputs(self) -> dict[str, Any]:
        """Those of the `inputs` that are arrays of floats."""
        return {name: leaf for name, leaf in self.inputs().items() if is_float_array(leaf)}

    def variables(self) -> dict[str, nnx.Variable[Any]]:
        """The Variables of the layer and of the arguments, by path."""
        modules = [leaf for leaf in self.inputs().values() if paths.is_node(leaf)]
        roots = [self.layer, *modules] if isinstance(self.layer, nnx.Pytree) else modules
        found = paths.walk(roots[0] if len(roots) == 1 else roots)
        return {paths.join(parts): node for parts, node in found if isinstance(node, nnx.Variable)}


def is_float_array(value: object) -> bool:
    """Whether `value` is an array of floating or complex numbers. A Python float is a setting."""
    return hasattr(value, "shape") and is_inexact(value)


def floats_in(tree: PyTree) -> list[jax.Array]:
    """The floating and complex leaves of an output."""
    return [jnp.asarray(leaf) for leaf in jax.tree.leaves(tree) if is_inexact(leaf)]


def _constant(seen: PyTree, call: Layer, args: tuple[Any, ...], kwargs: Keywords) -> PyTree:
    output = call(*args, **kwargs)
    if not _has_shapes_of(seen, output):
        seen = jax.tree.map(jnp.ones_like, output)

    def fixed(new: Leaf, old: Leaf) -> Leaf:
        return jnp.asarray(old, jnp.result_type(new)) if is_inexact(new) else new

    return jax.tree.map(fixed, output, seen)


def _has_shapes_of(one: PyTree, other: PyTree) -> bool:
    return jax.tree.flatten(jax.tree.map(np.shape, one)) == jax.tree.flatten(jax.tree.map(np.shape, other))


def innermost_first(root: Site, skipped: Sequence[str] = ()) -> Iterator[Site]:
    """The first call of each layer under `root`, and last `root`. The `skipped` paths count as constants."""
    calls = _first_calls(root)
    outputs = {paths.join(parts): call.output for parts, call in calls.items()}
    layers = {}
    if isinstance(root.layer, nnx.Module):
        layers = {place.parts: place.layer for place in tree(root.layer, inside_flax=True).everything()}

    def constants_under(prefix: str) -> dict[str, PyTree]:
        return {path.removeprefix(prefix): outputs.get(path) for path in skipped if path.startswith(prefix)}

    for parts, call in calls.items():
        prefix = paths.join(parts) + "/"
        if not parts or any(prefix.startswith(f"{path}/") for path in skipped):
            continue
        site = Site(parts, layers[parts], call.args, call.kwargs, constants_under(prefix))
        if _runs_alone(site, call.output):
            yield site
    yield root._replace(constants=constants_under(""))


def _first_calls(root: Site) -> dict[paths.Parts, Observation]:
    """Each layer's first call with concrete values. One inside a vmap or remat is checked via its parent."""
    if not isinstance(root.layer, nnx.Module):
        return {}
    calls: dict[paths.Parts, Observation] = {}

    def note(call: Observation) -> None:
        if not any(map(is_tracer, jax.tree.leaves((call.args, call.kwargs, call.output)))):
            calls.setdefault(call.parts, call)

    with jax.disable_jit():  # A scan is then a Python loop, so a recurrent cell has values.
        root.undone(lambda site: observe(note, site.layer, site.args, site.kwargs))
    return calls


def _runs_alone(site: Site, output: PyTree) -> bool:
    """A layer may need its parent, as one does whose stacked weights the parent scans over."""
    try:
        return _has_shapes_of(site.output(), output)
    except Exception:  # The user's layer may raise anything. It is still checked, as a part of its parent.
        return False
