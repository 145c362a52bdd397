"""Notices another model that shares some of the arrays with the units, by its optimizer."""

import gc
from collections.abc import Sequence

import jax
from flax import nnx

from layerseq import paths
from layerseq.errors import StructureError
from layerseq.optim.optimizer import serving, state_in


def require_unshared(model: nnx.Module, variables: Sequence[nnx.Variable[jax.Array]], path: str) -> None:
    """Raises if the units leave a part that another model has too, where its own layers may read them."""
    if _outsider(model, variables) is None:
        return
    gc.collect()  # A model that the user has dropped may live on in a cycle.
    outsider = _outsider(model, variables)
    if outsider is not None:
        raise StructureError(
            f"the units of '{path}' lie in layers that another model shares, and its '{outsider}' may read "
            "them. Put both models in one module, and pass a call= that runs both; or delete the other "
            "model's optimizer if you no longer need that model."
        )


def _outsider(model: nnx.Module, variables: Sequence[nnx.Variable[jax.Array]]) -> str | None:
    """A parameter that only the other model has."""
    links = [state_in(each).link for each in serving(variables)]
    others = [link.model for link in links if link and link.model is not model]
    if not others:
        return None
    own = paths.ids_under(model)
    for other in others:
        if paths.ids_under(other).issuperset(map(id, variables)):  # They stay within what both have.
            continue
        for parts, node in paths.walk(other):
            if isinstance(node, nnx.Param) and id(node) not in own:
                return paths.join(parts)
    return None
