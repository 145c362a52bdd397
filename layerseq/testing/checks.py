"""The public checks. A failure of a whole model says little, so each names the layer that is to blame.

`check_gradients` and `check_layer` record the arguments that each layer gets, and repeat the check on each
layer alone. A *law* is a property that a sound layer has. They are in `laws.py` and `transformed.py`.
"""

import dataclasses
import functools
import math
import numbers
from collections.abc import Callable, Iterable, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from layerseq import paths
from layerseq.addressing.finding import layers
from layerseq.arrays import describe
from layerseq.compiler import Loan
from layerseq.containers.selection import Where
from layerseq.containers.sequential import Residual, Sequential
from layerseq.errors import BadTypeError, BadValueError, UsageError
from layerseq.inspection.observe import require_callable
from layerseq.paths import Keywords, Layer
from layerseq.porting.from_torch import comparable
from layerseq.testing import gradients, laws, transformed
from layerseq.testing.laws import DoesNotApplyError
from layerseq.testing.sites import Site, innermost_first, is_float_array
from layerseq.testing.vectors import Pure
from layerseq.upstream.packages import TorchModule, is_torch_module
from layerseq.upstream.traces import is_tracing


def check_gradients(
    fn: Layer, /, *inputs: Any, order: int = 1, skip: Where = (), rtol: float | None = None, **kwargs: Any
) -> None:
    """Raises an `AssertionError` that names the innermost layer whose derivatives are wrong or not finite.

    >>> testing.check_gradients(ls.mlp([2, 4, 1], rngs=nnx.Rngs(0), dropout=0.5), jnp.ones((3, 2)))
    >>> testing.check_gradients(jnp.arctan2, jnp.ones(3), jnp.arange(3.0), order=2)

    The gradients must be finite at the very input. Then each layer is compared with finite differences, by
    each of its parameters and float arrays, with its random masks held fixed. That runs in float64 on the
    CPU. A layer with only a `custom_vjp` rule is checked in reverse mode alone.

    Args:
        fn: A function, or a callable NNX module. It is left as it was.
        *inputs: Its arguments, which may be any pytrees and modules. Integers are held fixed.
        order: 1, or 2 to check the second derivatives too.
        skip: Layers whose gradient is wrong on purpose, as for `ls.layers`. They count as constants.
        rtol: How far a derivative may be off, relative to its size, as in an adaptive solver. None is 1e-6.
        **kwargs: Keywords for the call.
    """
    if order not in (1, 2):
        raise BadValueError(f"order must be 1 or 2, got {order!r}.")
    root = _root(fn, inputs, kwargs, rtol)
    skipped = []
    skips_nothing = isinstance(skip, list | tuple) and not skip
    if not skips_nothing:
        if not isinstance(fn, nnx.Module):
            raise BadTypeError("skip names the layers of a module, but a function has none.")
        skipped = list(layers(fn, skip))

    def first_fault() -> str | None:
        sites = list(innermost_first(root, skipped))
        fault = _blamed(laws.finite, sites)
        try:
            for each_order in range(1, order + 1):
                fault = fault or _wrong_derivative(each_order, sites, may_lack=False)
        except DoesNotApplyError:
            is_empty = isinstance(fn, paths.Container) and not paths.layers_of(fn)
            if not is_empty:
                fault = "there is nothing to check: no layer maps floats or parameters to floats"
        return fault

    fault = root.keeping_references(first_fault)
    if fault:
        raise AssertionError(f"{fault}.")


def check_layer(
    layer: Layer, /, *inputs: Any, skip: str | Iterable[str] = (), rtol: float | None = None, **kwargs: Any
) -> list[str]:
    """Raises an `AssertionError` that names the first law that is broken, and the innermost layer to blame.

    >>> testing.check_layer(nnx.Linear(2, 3, rngs=nnx.Rngs(0)), jnp.ones((4, 2)), skip="second_order")
    ['finite', 'eval', 'batch', 'gradients', 'used', 'dtype', 'jit', 'remat', 'save']

    | law | what holds |
    |---|---|
    | finite | the output and the gradients are finite at the very input |
    | eval | in eval mode, two calls agree and no state changes |
    | batch | in eval mode, an example's output does not depend on the others |
    | gradients, second_order | the derivatives equal finite differences, as in `check_gradients` |
    | used | every parameter that is not frozen gets a gradient |
    | dtype | with bfloat16 weights and input, no output is wider |
    | jit, stack, remat | compiled, scanned and recomputed, it equals the plain call, state included |
    | save | it comes back from a file with the same output |

    The laws that compare two calls are tried at other weights too, since a gate at zero would hide a fault.

    Args:
        layer: Any callable NNX module, or a function. It is left as it was.
        *inputs: Its arguments. The first has the examples along its first axis.
        skip: The names of laws to leave out.
        rtol: How far derivatives and outputs may be off, relative to their size, as in an adaptive solver.
            None allows for rounding.
        **kwargs: Keywords for the call.

    Returns:
        The laws that ran. One that cannot apply is left out, as "stack" is where the shape changes.
    """
    skipped = [skip] if isinstance(skip, str) else list(skip)
    for name in skipped:
        if name not in _LAWS:
            raise BadValueError(f"there is no law {name!r}. The laws are {', '.join(_LAWS)}.")
    root = _root(layer, inputs, kwargs, rtol)
    names = [name for name in _LAWS if name not in skipped]
    return root.keeping_references(lambda: _laws_that_ran(root, names))


def _laws_that_ran(root: Site, names: list[str]) -> list[str]:
    sites = list(innermost_first(root))
    ran = []
    for name in names:
        try:
            fault = _LAWS[name](sites)
            if not fault and name in _COMPARING:
                fault = _at_other_weights(_COMPARING[name], root)
        except DoesNotApplyError:
            continue
        if fault:
            raise AssertionError(f"the law '{name}' fails: {fault}. If this is meant, pass skip=['{name}'].")
        ran.append(name)
    return ran


def check_port(
    model: nnx.Module,
    module: TorchModule,
    x: Any,
    *inputs: Any,
    channels_last: bool = False,
    skip: Where = (),
    rtol: float | None = None,
    **kwargs: Any,
) -> list[str]:
    """Raises an `AssertionError` that names the first layer whose output differs from a PyTorch module's.

    ```python
    ls.assign(model, module, layout="torch")
    testing.check_port(model, module, x)
    ```

    Both run in eval mode, and are left as they were. A layer is compared with the module at the same path,
    with its channels first or last, and so is the whole model. Norms must have the same epsilon too.

    Args:
        model: Any callable NNX module.
        module: The `torch.nn.Module` that it is a port of.
        x: An input, as PyTorch takes it.
        *inputs: Further arguments for both.
        channels_last: Whether the model has axis 1 at the end, as Flax's convolutions do, in an input and an
            output of three axes or more.
        skip: Layers that differ on purpose from the module of their name, as for `ls.layers`.
        rtol: How far an output may be off, relative to its size. None allows for rounding: 2.4e-5 in float32.
        **kwargs: Keywords for both.

    Returns:
        The paths of the layers that were compared, beside the whole.
    """
    if is_torch_module(model):
        raise BadTypeError("the NNX model comes first, and PyTorch's module second.")
    require_callable(model)
    original = comparable(module)
    _require_rtol(rtol)
    skipped = list(layers(model, skip)) if skip else []
    from layerseq.porting import first_difference  # It imports PyTorch, which is an extra.

    try:
        return first_difference.compare(
            model, original, (x, *inputs), kwargs, channels_last=channels_last, skip=skipped, rtol=rtol
        )
    except first_difference.DifferenceError as error:
        raise AssertionError(f"{error.finding} {error.cause}") from None


def _require_rtol(rtol: float | None) -> None:
    if rtol is not None and not (isinstance(rtol, numbers.Real) and 0 <= rtol < 1):
        raise BadValueError(f"rtol must be at least 0 and below 1, got {rtol!r}.")


def _root(layer: Layer, inputs: tuple[Any, ...], kwargs: Keywords, rtol: float | None) -> Site:
    _require_rtol(rtol)
    if not callable(layer) or isinstance(layer, type):
        raise BadTypeError(f"the layer must be a function or a callable NNX module, got {describe(layer)}.")
    if is_tracing():
        raise UsageError("the checks need values. Call them outside jit and other transforms.")
    args = tuple(jnp.asarray(value) if isinstance(value, float) else value for value in inputs)
    site = Site((), layer, args, kwargs, rtol=rtol)
    # JAX narrows NumPy's float64 at the first operation, and the laws compare dtypes.
    floats = {
        name: jax.device_put(leaf)
        for name, leaf in site.float_inputs().items()
        if isinstance(leaf, np.ndarray)
    }
    site = site.with_inputs(floats)
    for name, leaf in site.inputs().items():
        is_record = dataclasses.is_dataclass(leaf) and not paths.is_node(leaf)
        if is_record and any(map(is_float_array, getattr(leaf, "__dict__", {}).values())):
            raise BadTypeError(
                f"{name} is a {type(leaf).__name__}, which is no pytree, so its arrays would go unchecked. "
                "Register the class with jax.tree_util.register_dataclass, or pass a dict."
            )
    return site


def _blamed(fault_of: Callable[[Site], str | None], sites: Sequence[Site]) -> str | None:
    """If the whole model breaks a law, the fault of the innermost layer that does.

    Layers are looked at only then, since one may break a law in a way that the model around it makes up for.
    """
    *inner, root = sites
    fault = fault_of(root)
    if fault is None:
        return None
    for site in inner:
        try:
            inner_fault = fault_of(site)
        except DoesNotApplyError:
            continue
        if inner_fault:
            return f"{site.name} {inner_fault}"
    return f"{root.name} {fault}"


def _at_other_weights(fault_of: Callable[[Site], str | None], root: Site) -> str | None:
    """The fault with parameters of a moderate size. Each entry keeps its sign; zeros become positive."""
    graph, random = root.graph(), np.random.default_rng(0)
    leaves, parameters = list(graph.leaves), Pure(root).parameters
    for index in parameters:
        old = np.asarray(leaves[index])
        sizes = random.uniform(0.25, 0.75, old.shape) / math.sqrt(math.prod(old.shape[:-1]) or 1)
        leaves[index] = jax.device_put(np.where(old.real < 0, -sizes, sizes).astype(old.dtype))
    if not parameters:
        return None

    def fault() -> str | None:
        try:
            root.output()
        except Exception:  # The user's layer may refuse these weights in any way.
            return None
        if fault_of(root) is None:
            return None
        return f"at other weights than its present ones, {_blamed(fault_of, list(innermost_first(root)))}"

    return Loan(graph, leaves).run(fault)


def _only_joins_checked_layers(site: Site, sites: Sequence[Site]) -> bool:
    """Such a list inside the model has no code of the user's that could be wrong."""
    if not site.parts or type(site.layer) not in (Sequential, Residual):
        return False
    known = {other.parts for other in sites}
    return all((*site.parts, label) in known for label in paths.labels_of(cast(Sequential, site.layer)))


def _wrong_derivative(order: int, sites: Sequence[Site], may_lack: bool) -> str | None:
    """Every layer is checked by itself, since a small error would drown in the whole."""
    checked: set[int] = set()
    has_run = False
    for site in sites:
        if _only_joins_checked_layers(site, sites) or not (Pure(site).origin and site.gives_floats):
            continue
        try:
            fault = gradients.fault_of(site, order, checked)
        except gradients.NoDerivativeError as error:
            if may_lack:
                raise DoesNotApplyError from None
            assert isinstance(error.__cause__, Exception)
            fault = f"has no derivative of order {order}: {laws.summary_of(error.__cause__)}"
        if fault:
            return f"{site.name} {fault}"
        checked.update(map(id, site.variables().values()))
        has_run = True
    if not has_run:
        raise DoesNotApplyError
    return None


_COMPARING: dict[str, Callable[[Site], str | None]] = {
    "eval": laws.in_eval,
    "batch": laws.batch,
    "jit": transformed.jit,
    "stack": transformed.stack,
    "remat": transformed.remat,
    "save": laws.save,
}
# In the order in which they run. A layer that draws in eval mode would confuse the later ones.
_LAWS: dict[str, Callable[[Sequence[Site]], str | None]] = {
    "finite": functools.partial(_blamed, laws.finite),
    "eval": functools.partial(_blamed, laws.in_eval),
    "batch": functools.partial(_blamed, laws.batch),
    "gradients": functools.partial(_wrong_derivative, 1, may_lack=False),
    "second_order": functools.partial(_wrong_derivative, 2, may_lack=True),
    "used": functools.partial(_blamed, laws.used),
    "dtype": functools.partial(_blamed, laws.dtype),
    "jit": functools.partial(_blamed, transformed.jit),
    "stack": functools.partial(_blamed, transformed.stack),
    "remat": functools.partial(_blamed, transformed.remat),
    "save": functools.partial(_blamed, laws.save),
}
