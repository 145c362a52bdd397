"""Reads, moves and freezes the parameters of a model, and matches any kind of gradient to them by path."""

from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from layerseq import paths
from layerseq.arrays import describe, on_device
from layerseq.autodiff.arithmetic import KnownUse
from layerseq.autodiff.matching import STALE, Direction, arrays_for, params_and
from layerseq.autodiff.structure import FROZEN, Filter, Parameters, is_frozen
from layerseq.autodiff.tangent import Tangent, TangentOrigin, Used
from layerseq.compiler import Layout
from layerseq.errors import BadTypeError, StructureError
from layerseq.paths import Node
from layerseq.upstream.statistics import keep_if_frozen


def parameters(model: nnx.Module, wrt: Filter = nnx.Param) -> dict[str, jax.Array]:
    """A dict from path to floating or complex array, in layer order. A tied parameter appears once.

    >>> list(ls.parameters(ls.mlp([2, 4, 1], rngs=nnx.Rngs(0))))
    ['0/bias', '0/kernel', '2/bias', '2/kernel']

    Args:
        model: Any NNX module.
        wrt: An NNX filter for the Variables that count as parameters.
    """
    found = Parameters(model, wrt)
    return dict(zip(found.structure.paths, found.values(), strict=True))


def zero_tangent(model: nnx.Module, wrt: Filter = nnx.Param) -> Tangent:
    """The zero of this model's tangents: zeros of every parameter's shape, all unused.

    >>> ls.zero_tangent(nnx.Linear(2, 3, rngs=nnx.Rngs(0)))
    Tangent(2 parameters, 2 unused: {'bias': float32[3], 'kernel': float32[2, 3]})

    Args:
        model: Any NNX module.
        wrt: An NNX filter for the Variables that count as parameters.
    """
    found = Parameters(model, wrt)
    zeros = zeros_for(found.values())
    return Tangent(found.structure, zeros, [False] * len(zeros), TangentOrigin.of(model, found))


def zeros_for(values: list[jax.Array]) -> list[jax.Array]:
    """Zeros like each value. They lie in the device's memory as gradients do, wherever the value lies."""
    return Layout.map(lambda value: jnp.zeros_like(on_device(value)), values)


def move(model: nnx.Module, along: Mapping[str, Any]) -> None:
    """Adds a tangent to the model's parameters, in place. Frozen parameters stay as they are.

    >>> model = nnx.Linear(2, 1, rngs=nnx.Rngs(0))
    >>> ls.move(model, along=-0.5 * ls.grad(lambda model: model(jnp.ones(2)).sum())(model))
    >>> model.bias[...].tolist()
    [-0.5]

    Args:
        model: Any NNX module.
        along: A Tangent, or any mapping with the keys and shapes of `ls.parameters(model)`.

    Raises:
        StructureError: If the paths or shapes are not the model's.
    """
    found = covered_by(along, model)
    arrays, used = align(along, model, found)
    values = found.values()
    moved = Layout.map(lambda value, step: (value + step).astype(value.dtype), values, arrays)
    for variable, old, new, step, is_used in zip(found.variables, values, moved, arrays, used, strict=True):
        if is_frozen(variable):
            continue
        if is_used is True:
            variable.set_raw_value(new)
        else:  # Adding 0.0 would turn an unused parameter's -0.0 into 0.0.
            variable.set_raw_value(jnp.where(is_used | (step != 0), new, old))


def freeze(module: Node) -> None:
    """Makes the parameters of a module, a slice or one Variable count as unused.

    >>> model = ls.mlp([2, 4, 1], rngs=nnx.Rngs(0))
    >>> ls.freeze(model[:2])
    >>> sorted(ls.grad(lambda model: model(jnp.ones(2)).sum())(model).unused)
    ['0/bias', '0/kernel']

    A frozen BatchNorm normalises by its running statistics and keeps them, in any mode. Dropout goes on.

    Args:
        module: What to freeze, in place.
    """
    for variable in _freezable(module):
        variable.set_metadata(FROZEN, True)
    for _, node in paths.walk(module):
        keep_if_frozen(node)


def unfreeze(module: Node) -> None:
    """Undoes `freeze`. The optimizer takes up the parameters' moments where they stopped.

    A BatchNorm is then in the mode that the model was last given.

    Args:
        module: A module, a slice or one Variable.
    """
    for variable in _freezable(module):
        if variable.has_metadata(FROZEN):
            variable.del_metadata(FROZEN)


def _freezable(module: Node) -> list[nnx.Variable[Any]]:
    if not (callable(module) or isinstance(module, nnx.Pytree | nnx.Variable | list | tuple)):
        raise BadTypeError(f"expected a module, a slice of one or a Variable; got {describe(module)}.")
    variables = (node for _, node in paths.walk(module) if isinstance(node, nnx.Variable))
    return [variable for variable in variables if not isinstance(variable, nnx.RngState)]


def covered_by(tangent: Direction, model: nnx.Module) -> Parameters:
    """The parameters that `tangent` must match: a Tangent's own, or else its keys and every `nnx.Param`."""
    keys = set(tangent) if isinstance(tangent, Mapping) else set()
    own = Parameters(model, lambda parts, _: paths.join(parts) in keys)
    if isinstance(tangent, Tangent) and own.structure.paths == tangent._structure.paths:
        return own
    return params_and(keys, model)


def share_of(
    tangent: Direction, model: nnx.Module, whole: Parameters, own: Parameters
) -> tuple[list[jax.Array], list[Used]]:
    """A tangent's array and used flag for each of `own`, the parameters that one optimizer trains.

    The tangent may be that of `whole`, or of any other set of the model's parameters that includes `own`. It
    may lack frozen ones, which then get zeros and count as unused.
    """
    failures = []
    for found in _candidates(tangent, model, whole):
        try:
            arrays, used = _align(tangent, model, found)
        except StructureError as error:
            failures.append(error)
            continue
        position = {id(variable): number for number, variable in enumerate(found.variables)}
        lacking = [variable for variable in own.variables if id(variable) not in position]
        if not all(map(is_frozen, lacking)):
            continue
        for number, variable in enumerate(lacking, start=len(arrays)):
            position[id(variable)] = number
        arrays = arrays + zeros_for([variable.get_raw_value() for variable in lacking])
        used = used + [False] * len(lacking)
        picked = [position[id(variable)] for variable in own.variables]
        return [arrays[number] for number in picked], [used[number] for number in picked]
    if failures:
        raise failures[0]
    raise StructureError("the tangent lacks some of the optimizer's parameters." + STALE)


def _candidates(tangent: Direction, model: nnx.Module, whole: Parameters) -> Iterator[Parameters]:
    """The sets that `tangent` may be of. The second costs a walk, so it is found only if the first fails."""
    yield whole
    yield covered_by(tangent, model)


def align(tangent: Direction, model: nnx.Module, found: Parameters) -> tuple[list[jax.Array], list[KnownUse]]:
    """A tangent's array and used flag for each of `found`, or an error if it does not fit them."""
    arrays, _ = _align(tangent, model, found)
    if isinstance(tangent, Tangent):
        return arrays, tangent._used
    return arrays, [True] * len(arrays)


def _align(tangent: Direction, model: nnx.Module, found: Parameters) -> tuple[list[jax.Array], list[Used]]:
    """Like `align`, but where JAX has rebuilt the tangent, a flag stays None and is not computed."""
    if isinstance(tangent, Tangent):
        tangent._require_match(found.structure, found.values(), TangentOrigin.of(model, found), "the model")
        return tangent._arrays, tangent._flags
    arrays = arrays_for(tangent, model, found)
    return arrays, [True] * len(arrays)
