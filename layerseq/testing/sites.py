"""A call site: one layer with the arguments that it gets inside a model.

To name the layer that is at fault, a check must run each layer alone, on the inputs that it really gets,
and leave the user's model as it was.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from layerseq import paths
from layerseq.arrays import Leaf, PyTree, is_array_type, is_inexact
from layerseq.compiler import Graph, Loan
from layerseq.containers.tree import tree
from layerseq.inspection.observe import Observation, observe
from layerseq.inspection.taps import Tapped
from layerseq.paths import Keywords, Layer
from layerseq.testing.interpreter import computed
from layerseq.upstream.jaxprs import is_concrete_reference
from layerseq.upstream.traces import is_tracer, is_tracing, trace_id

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
    gives_floats: bool = True
    rtol: float | None = None  # how far its results may be off, if that is more than by rounding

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
        return Loan(self.graph()).run(lambda: function(self))

    def output(self) -> PyTree:
        """The layer's output. Nothing changes."""
        return computed(lambda: self.undone(Site.call))

    def keeping_references(self, function: Callable[[], Result]) -> Result:
        """`function()`. Then each `jax.Ref` in reach has its value again. No loan can undo a write to one."""
        references: list[Any] = list(filter(is_concrete_reference, self.graph().nodes))
        before = [(reference, reference[...]) for reference in references]
        try:
            return function()
        finally:
            for reference, value in before:
                reference[...] = value

    def require_callable(self) -> None:
        """Raises what the plain call does. That is no broken law."""
        graph = self.graph()

        def call(leaves: list[Leaf], arrays: dict[str, jax.Array]) -> None:
            # A table that the layer caches at its first call must not be a tracer.
            with jax.ensure_compile_time_eval():
                Loan(graph, leaves).run(lambda: self.with_inputs(arrays).call())

        with contextlib.suppress(Exception):  # It may only need values. If not, it raises again below.
            jax.eval_shape(call, list(graph.leaves), self.float_inputs())
            return
        self.undone(Site.call)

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
    root.require_callable()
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
        site = Site(
            parts,
            layers[parts],
            call.args,
            call.kwargs,
            constants_under(prefix),
            bool(floats_in(call.output)),
            root.rtol,
        )
        if _runs_alone(site, call.output):
            yield site
    output = calls[()].output if () in calls else root.output()
    yield root._replace(constants=constants_under(""), gives_floats=bool(floats_in(output)))


def _first_calls(root: Site) -> dict[paths.Parts, Observation]:
    """Each layer's first call. One inside a vmap or remat has no values, and is checked via its parent."""
    if not isinstance(root.layer, nnx.Module):
        return {}
    calls: dict[paths.Parts, Observation] = {}
    leaves: list[Any] = []
    known = root.graph().numbers

    def arrays() -> list[jax.Array]:
        own_trace = trace_id()
        calls.clear()

        def note(call: Observation) -> None:
            if trace_id() == own_trace:
                calls.setdefault(call.parts, call)

        with jax.disable_jit():  # A scan is then a Python loop, so a recurrent cell has values.
            root.undone(lambda site: observe(note, site.layer, site.args, site.kwargs))
        leaves[:] = jax.tree.leaves(list(map(_values_of, calls.values())), is_leaf=paths.is_node)
        if is_tracing() and not all(_is_plain(leaf) or id(leaf) in known for leaf in leaves):
            raise TypeError("an object that was made in the call may hide a tracer")  # So it runs plainly.
        return list(filter(is_tracer, leaves))

    values = iter(computed(arrays))

    def filled(call: Observation) -> Observation:
        args, kwargs, output = jax.tree.map(
            lambda leaf: next(values) if is_tracer(leaf) else leaf, _values_of(call), is_leaf=paths.is_node
        )
        return call._replace(args=args, kwargs=kwargs, output=output)

    return {parts: filled(call) for parts, call in calls.items()}


def _values_of(call: Observation) -> PyTree:
    return call.args, call.kwargs, call.output


def _is_plain(leaf: object) -> bool:
    return is_array_type(type(leaf)) or isinstance(leaf, str | type | np.dtype)


def _runs_alone(site: Site, output: PyTree) -> bool:
    """A layer may need its parent, as one does whose stacked weights the parent scans over."""
    try:
        return _has_shapes_of(site.output(), output)
    except Exception:  # The user's layer may raise anything. It is still checked, as a part of its parent.
        return False
