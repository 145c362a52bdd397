"""How Flax stores modules and Variables, and ties each to the trace that may change it."""

import inspect
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from flax import nnx
from flax.nnx.graphlib import GRAPH_CONTEXT

from layerseq.errors import BadTypeError

_TRACE = "_pytree__state"
DATA_FLAGS = "_pytree__nodes"
# What Flax keeps on every module for its own use.
BOOKKEEPING = frozenset({_TRACE, DATA_FLAGS})
# The type of the mapping under `DATA_FLAGS`, which says of each attribute whether it is data.
DataFlags: type[Mapping[str, bool]] = type(vars(nnx.Module())[DATA_FLAGS])

value_of: Callable[[nnx.Variable[Any]], Any] = operator.attrgetter("_raw_value")
metadata_of: Callable[[nnx.Variable[Any]], dict[str, Any]] = operator.attrgetter("_var_metadata")
_SLOTS = vars(nnx.Variable)
# These two bypass Flax's hooks and its check of the trace.
set_value: Callable[[nnx.Variable[Any], Any], None] = _SLOTS["_raw_value"].__set__
set_metadata: Callable[[nnx.Variable[Any], dict[str, Any]], None] = _SLOTS["_var_metadata"].__set__
_variable_trace = _SLOTS["_trace_state"]


def attributes_of(module: nnx.Pytree) -> list[str]:
    """The names of a module's attributes, without the one that ties it to a trace."""
    return [name for name in vars(module) if name != _TRACE]


def table_of(node: object) -> dict[str, Any]:
    """The dict of a module's attributes or of a Variable's metadata; an empty one for anything else."""
    if isinstance(node, nnx.Pytree):
        return vars(node)
    return metadata_of(node) if isinstance(node, nnx.Variable) else {}


def flags_of(flags: Any) -> tuple[tuple[str, bool], ...]:
    """The contents of a `DataFlags`."""
    return tuple(sorted(flags._mapping.items()))


def is_mutable_array(variable: Any) -> bool:
    """Whether a Variable was made with `hijax=True` or `ref=True`, so that JAX itself tracks its writes."""
    return not issubclass(type(variable), nnx.Variable) or metadata_of(variable).get("ref", False)


def present_ties() -> tuple[object, object]:
    """What ties a module, and what ties a Variable, to the present trace."""
    state = vars(nnx.Module())[_TRACE]
    return state, state.trace_state


def ties_of(node: object) -> tuple[object, object]:
    """What ties `node` to its trace, in the form of `present_ties`."""
    if isinstance(node, nnx.Pytree):
        return vars(node)[_TRACE], None
    if issubclass(type(node), nnx.Variable):
        return None, _variable_trace.__get__(node)
    return None, None


def tie(node: object, ties: tuple[object, object]) -> None:
    """Ties `node` to the trace that `ties` came from, if it is a module or a Variable."""
    if isinstance(node, nnx.Pytree):
        vars(node)[_TRACE] = ties[0]
    elif issubclass(type(node), nnx.Variable):
        _variable_trace.__set__(node, ties[1])


def require_writable(node: Any) -> None:
    """Lets Flax refuse a write from another trace than the node's own."""
    if isinstance(node, nnx.Pytree):
        node._check_valid_context(lambda: f"Cannot mutate '{type(node).__name__}' from different trace level")
    elif issubclass(type(node), nnx.Variable):
        node._check_can_update()


def ends_cached_partial(arguments: Iterable[object]) -> bool:
    """Whether `nnx.cached_partial` is calling with these. If so, Flax is kept from raising its own error."""
    cache = GRAPH_CONTEXT.tmp_static_cache
    if cache is None or not any(argument in cache for argument in arguments):
        return False
    GRAPH_CONTEXT.tmp_static_cache = None
    return True


class SeesFlattening:
    """The base of a Flax pytree that is told when Flax or JAX takes it apart. It comes first in the bases."""

    __slots__ = ()

    def _before_flattening(self) -> None:
        raise NotImplementedError

    def _graph_node_flatten(self) -> Any:
        self._before_flattening()
        return super()._graph_node_flatten()  # type: ignore[misc]

    def _pytree__flatten(self) -> Any:
        self._before_flattening()
        return super()._pytree__flatten()  # type: ignore[misc]

    def _pytree__flatten_with_paths(self) -> Any:
        self._before_flattening()
        return super()._pytree__flatten_with_paths()  # type: ignore[misc]


class InitSignature:
    """A class's `__signature__`: that of `__init__`, which the `__call__` of Flax's metaclass hides."""

    def __get__(self, instance: object, owner: Any) -> inspect.Signature:
        if instance is not None:  # That of a layer is its call's.
            raise AttributeError("__signature__")
        signature = inspect.signature(owner.__init__)
        return signature.replace(parameters=list(signature.parameters.values())[1:])


def mutable_array_error(variable: object) -> BadTypeError:
    """The error for a Variable whose writes JAX itself tracks."""
    option = "ref" if issubclass(type(variable), nnx.Variable) else "hijax"
    return BadTypeError(
        f"layerseq cannot trace or train a Variable made with {option}=True. "
        f"Build the model with plain Variables, or convert it with nnx.vars_as(model, {option}=False)."
    )
