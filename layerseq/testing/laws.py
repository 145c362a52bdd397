"""The laws of `check_layer` that need no Flax transform.

Each gives None, or what is wrong as the rest of a sentence that begins with the layer's name.
"""

import contextlib
import functools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from layerseq import paths
from layerseq.arrays import Array, PyTree, describe, is_array_type, is_inexact
from layerseq.autodiff.closures import require_paths
from layerseq.autodiff.structure import Parameters
from layerseq.autodiff.transforms import grad
from layerseq.checkpoint import save_load
from layerseq.checkpoint.encode import Description
from layerseq.containers.modes import EVAL_KEYWORDS, set_mode
from layerseq.errors import LayerseqError, StructureError
from layerseq.testing import interpreter
from layerseq.testing.comparison import difference, first_difference
from layerseq.testing.derivatives import Traced
from layerseq.testing.interpreter import computed
from layerseq.testing.sites import NEEDS_VALUES, Site, floats_in, is_float_array
from layerseq.testing.vectors import Pure, as_vector, pull, set_dtypes


class DoesNotApplyError(Exception):
    """The law says nothing about this call."""


def summary_of(error: Exception) -> str:
    """An error's class and first line."""
    first_line, _, _ = str(error).strip().partition("\n")
    return f"{type(error).__name__}: {first_line.rstrip('.')}"


def _is_finite(array: Array) -> bool:
    return bool(np.isfinite(array).all())


def finite(site: Site) -> str | None:
    """The output and the gradients are finite at the given input, in the layer's own dtypes."""
    function = Pure(site)
    output = computed(lambda: as_vector(site.undone(Site.call)))
    if not _is_finite(output):
        nonfinite_names = [
            name for name, value in zip(function.names, function.origin, strict=True) if not _is_finite(value)
        ]
        cause = "a division by zero, an overflow, or a root or logarithm of a negative number"
        if nonfinite_names:
            cause = f"that {nonfinite_names[0]} is not finite"
        return f"gives an output that is not finite. The likely cause is {cause}"
    if not function.origin:
        return None
    weights = np.random.default_rng(0).normal(size=output.shape).astype(np.float32)
    gradient: Callable[..., list[jax.Array]] = functools.partial(pull, function)
    try:
        with contextlib.suppress(*NEEDS_VALUES):
            gradient = Traced(function, function.origin, widens=False).derived(pull, weights)
        arrays = gradient(function.origin, weights)
    except NEEDS_VALUES as error:
        return f"has no gradient: {summary_of(error)}. The likely cause is NumPy in place of jax.numpy"
    except Exception as error:  # The user's layer or custom rule may raise anything.
        return f"cannot be differentiated in reverse mode: {summary_of(error)}"
    for name, array in zip(function.names, arrays, strict=True):
        if not _is_finite(array):
            return (
                f"has a gradient by {name} that is not finite at this input. The likely cause is a root, a "
                "norm or a division at zero, or a `where` whose other branch is not finite there. Make the "
                "argument safe before that operation"
            )
    return None


def used(site: Site) -> str | None:
    """Every parameter that is not frozen gets a gradient."""
    modules = [leaf for leaf in (site.layer, *site.inputs().values()) if isinstance(leaf, nnx.Module)]
    try:
        for module in modules:
            require_paths(module, nnx.Param, "never train")
    except StructureError as error:
        return f"has weights that it does not own: {str(error).rstrip('.')}"
    trained = [_trained_in(module) for module in modules]
    if not any(trained):
        raise DoesNotApplyError
    # The site is an argument too, so it has the very copy that is differentiated.
    gradient = grad(lambda module, site: as_vector(site.call()).sum())

    def unused_in(module: nnx.Module, site: Site) -> frozenset[str]:
        return gradient(module, site).unused

    for module, names in zip(modules, trained, strict=True):
        unused = computed(functools.partial(site.undone, functools.partial(unused_in, module)))
        forgotten = [path for path in names if path in unused]
        if forgotten:
            return (
                f"gives no gradient to its parameter '{forgotten[0]}'. The likely cause is that the call "
                "forgets it, or drops its result"
            )
    return None


def _trained_in(module: nnx.Module) -> list[str]:
    found = Parameters(module, nnx.Param)
    return [path for path, frozen in zip(found.structure.paths, found.frozen(), strict=True) if not frozen]


def _in_eval_mode(site: Site) -> Site:
    """Puts every module that the call can reach in eval mode."""
    done: set[int] = set()
    for node in site.graph().nodes:
        if isinstance(node, nnx.Module) and id(node) not in done:
            set_mode(node, evaluating=True)
            done |= paths.ids_under(node)
    flags = {name: value for name, value in EVAL_KEYWORDS.items() if type(site.kwargs.get(name)) is bool}
    return site._replace(kwargs=site.kwargs | flags)


def _lasting_state(site: Site) -> dict[str, PyTree]:
    """What a layer remembers. What it sows is a result, and a random stream shows in the output."""
    state = {
        f"'{path}'": variable.get_raw_value()
        for path, variable in site.variables().items()
        if not isinstance(variable, nnx.Intermediate | nnx.RngState)
    }
    for parts, node in paths.walk(site.layer):
        if isinstance(node, nnx.Module):
            numbers = {name: value for name, value in vars(node).items() if _is_number(value)}
            state.update({f"'{paths.join((*parts, name))}'": value for name, value in numbers.items()})
    return state


def _is_number(value: object) -> bool:
    return isinstance(value, int | float | np.ndarray | jax.Array)


def in_eval(site: Site) -> str | None:
    """In eval mode, two calls agree and no state changes."""

    def two_calls(site: Site) -> tuple[PyTree, ...]:
        site = _in_eval_mode(site)
        return _lasting_state(site), site.call(), site.call(), _lasting_state(site)

    before, first, second, after = computed(lambda: site.undone(two_calls))
    moved = first_difference(after, before, rtol=0)
    if moved:
        return (
            f"changes its state in eval mode: {moved}. The likely cause is an update that does not look at "
            "`use_running_average`"
        )
    varies = difference(second, first, site.rtol)
    if varies:
        return (
            f"gives another output at a second call in eval mode: it {varies}. The likely cause is a random "
            "draw that does not look at `deterministic`"
        )
    return None


def batch(site: Site) -> str | None:
    """In eval mode, an example's output does not depend on the others."""
    arrays = _with_examples(site)
    count = len(next(iter(arrays.values())))

    def rows_of(example: int, changes_others: bool) -> list[jax.Array]:
        inputs = {
            name: _with_other_examples(array, example) for name, array in arrays.items() if changes_others
        }
        output = site.with_inputs(inputs).undone(lambda site: _in_eval_mode(site).call())
        return [leaf[example] for leaf in jax.tree.leaves(output) if np.shape(leaf)[:1] == (count,)]

    for example in (0, count - 1):
        expected = computed(functools.partial(rows_of, example, changes_others=False))
        if not expected:
            raise DoesNotApplyError
        changed = difference(
            computed(functools.partial(rows_of, example, changes_others=True)), expected, site.rtol
        )
        if changed:
            return (
                f"mixes examples: when the others change, the output of example {example} {changed}. The "
                "likely cause is a mean, a softmax or a reshape over the wrong axis"
            )
    return None


def _with_examples(site: Site) -> dict[str, Any]:
    """The inputs whose first axis is that of the examples, as the first array among them tells."""
    arrays = {name: leaf for name, leaf in site.inputs().items() if is_array_type(type(leaf))}
    # In a dict, JAX lists the labels first if their name comes first.
    matrices = [
        leaf
        for leaf in jax.tree.leaves(site.args[:1], paths.is_node)
        if is_array_type(type(leaf)) and np.ndim(leaf) > 1
    ]
    first = next((name for name, leaf in arrays.items() if not matrices or leaf is matrices[0]), "")
    shape = np.shape(arrays.get(first, 0))
    if len(shape) < 2 or shape[0] < 2:
        raise DoesNotApplyError
    if shape[0] in shape[1:]:  # Another input may be a mask or a table that all examples share.
        return {first: arrays[first]}
    return {name: leaf for name, leaf in arrays.items() if np.shape(leaf)[:1] == shape[:1]}


def _with_other_examples(array: Any, kept: int) -> jax.Array:
    """Each other example becomes a shrunk copy of the kept one, which stays in the domain of most layers."""
    array = jnp.asarray(array)
    others = jnp.broadcast_to(array[kept], array.shape)
    if is_inexact(array):
        others = others * np.random.default_rng(0).uniform(0.25, 0.75, array.shape).astype(array.dtype)
    is_kept = (np.arange(len(array)) == kept).reshape(-1, *[1] * (array.ndim - 1))
    return jnp.where(is_kept, array, others)


def _narrowed(value: Any) -> Any:
    is_real = is_float_array(value) and not jnp.iscomplexobj(value)
    return interpreter.with_floats(value, jnp.bfloat16) if is_real else value


def dtype(site: Site) -> str | None:
    """With bfloat16 weights and input, nothing is promoted to a wider output."""
    # Flax keeps running statistics in float32, whatever `param_dtype` is.
    variables = [
        variable
        for variable in site.variables().values()
        if is_float_array(variable.get_raw_value()) and not isinstance(variable, nnx.BatchStat)
    ]
    if not (variables or site.float_inputs()):
        raise DoesNotApplyError

    def call(site: Site) -> PyTree:
        for variable in variables:
            variable.set_raw_value(_narrowed(variable.get_raw_value()))
        set_dtypes(site.graph().nodes, jnp.bfloat16)
        return site.with_inputs({name: _narrowed(leaf) for name, leaf in site.float_inputs().items()}).call()

    cause = (
        "The likely cause is a NumPy number, a statistic, an FFT, or an array made without the input's dtype"
    )
    try:
        output = computed(lambda: site.undone(call))
    except NotImplementedError:  # LAPACK, for one, has no bfloat16.
        raise DoesNotApplyError from None
    except Exception as error:  # Whatever the user's layer raises here breaks the law.
        return f"fails in bfloat16: {summary_of(error)}. {cause}"
    for leaf in floats_in(output):
        if not jnp.iscomplexobj(leaf) and leaf.dtype.itemsize > 2 and not jax.typeof(leaf).weak_type:
            return f"gives {describe(leaf)} for bfloat16 weights and input. {cause}"
    return None


def save(site: Site) -> str | None:
    """It comes back from a file with the same output."""
    if not isinstance(site.layer, nnx.Module):
        raise DoesNotApplyError
    try:
        loaded = _round_trip(site.copy().layer)
    except LayerseqError as error:
        return f"does not come back from a file: {summary_of(error)}"
    cause = "The likely cause is state that is kept outside its attributes"
    try:
        changed = difference(site._replace(layer=loaded).output(), site.output(), site.rtol)
    except Exception as error:  # Whatever the user's layer raises here breaks the law.
        return f"fails once it is loaded from a file: {summary_of(error)}. {cause}"
    if changed:
        return f"gives another output once it is loaded from a file: it {changed}. {cause}"
    return None


def _round_trip(layer: Any) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "layer.safetensors")
        needs_into = save_load.write(path, layer)
        if not needs_into:
            # The user's own classes and functions are named "module:name", and `load` needs them in `allow`.
            users_own = [item for name, item in Description(layer).named.items() if ":" in name]
            return save_load.load(path, allow=users_own)
        # Zeros, so that an array which the file does not bring back shows in the output.
        for _, node in paths.walk(layer):
            if isinstance(node, nnx.Variable) and is_float_array(node.get_raw_value()):
                node.set_raw_value(jnp.zeros_like(node.get_raw_value()))
        return save_load.load(path, into=layer)
