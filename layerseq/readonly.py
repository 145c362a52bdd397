"""A dict that refuses writes, for results in which a write would silently do nothing."""

from collections.abc import Iterable, Mapping
from typing import Any, NoReturn, TypeVar

import jax

from layerseq.errors import BadTypeError

Value = TypeVar("Value")


class RefusesWrites(dict[str, Value]):
    """A dict whose every write is an error with the message `_refusal`."""

    _refusal: str

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise BadTypeError(self._refusal)

    __setitem__ = __delitem__ = __ior__ = _refuse
    clear = pop = popitem = setdefault = update = _refuse


@jax.tree_util.register_pytree_with_keys_class
class ReadOnly(RefusesWrites[Value]):
    """To JAX it is a pytree like a dict. `advice` says how to change what it shows."""

    def __init__(self, items: Mapping[str, Value], advice: str):
        super().__init__(items)
        self._refusal = f"this mapping is read-only. {advice}"

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)  # A copy is the user's own.

    def tree_flatten_with_keys(self) -> tuple[list[tuple[object, Value]], tuple[str, ...]]:
        names = tuple(sorted(self))
        return [(jax.tree_util.DictKey(name), self[name]) for name in names], names

    @classmethod
    def tree_unflatten(cls, names: tuple[str, ...], values: Iterable[Value]) -> "ReadOnly[Value]":
        return cls(dict(zip(names, values, strict=True)), "Make a dict of it first.")
