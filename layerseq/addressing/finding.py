"""`layers` and `replace`: find and swap layers by path, in any NNX module and at any depth."""

from collections.abc import Mapping
from typing import Any

from flax import nnx

from layerseq.arrays import describe
from layerseq.autodiff.structure import require_module
from layerseq.containers import locations
from layerseq.containers.layer_list import require_settable
from layerseq.containers.selection import Where, all_layers, select
from layerseq.errors import BadTypeError, BadValueError
from layerseq.paths import Layer


def layers(model: nnx.Module, where: Where | None = None) -> dict[str, Any]:
    """The layers of a model by path, each before those inside it.

    >>> model = ls.Sequential({"body": ls.mlp([2, 4, 4], rngs=nnx.Rngs(0)), "out": jnp.tanh})
    >>> list(ls.layers(model))
    ['body', 'body/0', 'body/1', 'body/2', 'out']
    >>> list(ls.layers(model, nnx.Linear)), list(ls.layers(model, "*/1"))
    (['body/0', 'body/2'], ['body/1'])

    Args:
        model: Any NNX module. Its layers are the callable modules in it, and the functions in its containers
            and `nnx.List`s. A tied layer is listed at each of its paths.
        where: A class, a path, a glob or a list of these. In a glob, `*` stands for one part of a path or for
            some of its letters, and `**` for any number of parts.

    Raises:
        BadKeyError: If an entry of `where` matches nothing.
    """
    require_module(model)
    found = all_layers(model)
    if where is None:
        return found
    return select(model, found, where)


def replace(model: nnx.Module, replacements: Mapping[str, Layer]) -> None:
    """Puts layers at paths, in place: all of them or, if one fails, none.

    >>> model = ls.mlp([2, 4, 1], rngs=nnx.Rngs(0))
    >>> ls.replace(model, {"1": jnp.tanh})
    >>> model[1] is jnp.tanh
    True

    Optimizer state follows the Variables, so a layer that is wrapped in another keeps its moments. A layer
    that is tied to other paths is replaced at this path alone, which unties it.

    Args:
        model: Any NNX module.
        replacements: The new layer for each path. All paths are those of the model before the call.

    Raises:
        BadKeyError: If there is nothing at a path.
        BadTypeError: If a value is no layer.
        BadValueError: If two paths lead to one place, inside a tied layer, and are given different layers.
    """
    require_module(model)
    if not isinstance(replacements, Mapping):
        raise BadTypeError(f"replace takes a dict from path to layer, got {describe(replacements)}.")
    claimed: dict[tuple[int, Any], str] = {}
    changes = []
    for path, layer in replacements.items():
        location = locations.at(model, path)
        require_settable(location, layer, path)
        other = claimed.setdefault((id(location.holder), location.label), path)
        if replacements[other] is not layer:
            raise BadValueError(
                f"'{other}' and '{path}' are one place in a tied layer, so they need the same layer."
            )
        if layer is not location.value:
            changes.append((location, layer))
    one_per_holder = {id(location.holder): location for location, _ in changes}
    undo = [location.restorer() for location in one_per_holder.values()]
    try:
        for location, layer in changes:
            location.current().set(layer)
    except BaseException:  # Even an interrupt must not leave the model half edited.
        for restore in undo:
            restore()
        raise
