"""Where a pack is between calls: beside the rows that the model has, or held in their place."""

import weakref
from collections.abc import Sequence
from operator import call, is_
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from flax import nnx

from layerseq.arrays import Leaf, Placeholder, kind_of, type_of
from layerseq.errors import UsageError
from layerseq.rolling import rows as row_ops
from layerseq.rolling import storage
from layerseq.upstream import flax
from layerseq.upstream.jaxprs import ArrayType
from layerseq.upstream.traces import is_tracing

# By the id of its first row, each pack whose rows all still live.
_BESIDE: dict[int, tuple[list[weakref.ref[Any]], jax.Array]] = {}


def join(rows: list[Leaf]) -> jax.Array | None:
    """The rows stacked, or None if they are unlike. It costs nothing if they are those of the last time."""
    references, pack = _BESIDE.get(id(rows[0]), ([], None))
    if len(references) == len(rows) and all(map(is_, map(call, references), rows)):
        return pack
    if Held in map(type, rows) or len(set(map(kind_of, rows))) > 1:
        return None
    pack = row_ops.stack(rows)
    _remember(rows, pack)
    return pack


def split(pack: jax.Array) -> list[jax.Array]:
    """The rows of `pack`, remembered for `join`."""
    rows = row_ops.unstack(pack)
    _remember(rows, pack)
    return rows


def _remember(rows: Sequence[Leaf], pack: Leaf) -> None:
    if is_tracing() or not all(issubclass(kind, type(pack)) for kind in set(map(type, rows))):
        return  # NumPy arrays can change in place.
    key, forget = id(rows[0]), _BESIDE.pop

    def drop(_: Any) -> None:
        forget(key, None)

    _BESIDE[key] = [weakref.ref(row, drop) for row in rows], pack


def current_value(variable: nnx.Variable[Leaf]) -> Leaf:
    """The array of a Variable that is in no pack, also in `ls.hold`."""
    value = flax.value_of(variable)
    if type(value) is not Held:
        return value
    value.holding.is_owned = False
    return value.holding.array


def set_current_value(variable: nnx.Variable[Leaf], array: jax.Array) -> None:
    """Sets the array of a Variable that is in no pack. It stays held if it can."""
    value = flax.value_of(variable)
    if type(value) is Held and value.type == type_of(array):
        value.holding.replace(array, is_owned=False)
    else:
        variable.set_raw_value(array)


class Holding:
    """The array of one Variable, or the pack of several, which have a `Held` in its place meanwhile."""

    def __init__(self, variables: list[nnx.Variable[Leaf]], array: Leaf, holder: str):
        self.variables, self.holder = variables, holder
        self.is_pack = len(variables) > 1
        self.array = array
        # Whether nobody else has the array, so that it may be donated.
        self.is_owned = self.is_pack and _BESIDE.pop(id(flax.value_of(variables[0])), None) is not None
        self._spare: jax.Array | None = None
        self._keeps_spare = False
        kind = type_of(flax.value_of(variables[0]))
        self.placeholders = [Held(self, kind) for _ in variables]
        for variable, placeholder in zip(variables, self.placeholders, strict=True):
            flax.set_value(variable, placeholder)

    def replace(self, array: jax.Array, is_owned: bool = True) -> None:
        """Takes a new value."""
        self._spare = self.array if self._keeps_spare and self.is_owned and is_owned else None
        self.array, self.is_owned, self._keeps_spare = array, is_owned, False

    def take_spare(self) -> jax.Array:
        """An array to write the next value into. The one that this replaces becomes the next spare."""
        spare, self._spare, self._keeps_spare = self._spare, None, True
        return storage.copy(self.array) if spare is None or spare.is_deleted() else spare

    def own(self) -> None:
        """Makes the array safe to donate."""
        if not self.is_owned:
            self.replace(jax.block_until_ready(storage.copy(jnp.asarray(self.array))))

    def is_intact(self) -> bool:
        """Whether no Variable has been written to."""
        return all(map(is_, map(flax.value_of, self.variables), self.placeholders))

    def release(self, keep_pack: bool = False) -> None:
        """Gives the Variables their current arrays. One that was written to keeps what it was given."""
        if isinstance(self.array, jax.Array) and self.array.is_deleted():  # A call failed after donation.
            self.holder = ""
            return
        rows = (split if keep_pack else storage.unstack)(self.array) if self.is_pack else [self.array]
        for variable, placeholder, row in zip(self.variables, self.placeholders, rows, strict=True):
            if flax.value_of(variable) is placeholder:
                flax.set_value(variable, row)
        self.array, self._spare, self.placeholders = None, None, []


class Held(Placeholder):
    """Refuses every use, so that nothing reads stale weights."""

    def __init__(self, holding: Holding, kind: ArrayType):
        self.holding, self.type = holding, kind

    def refuse(self, *args: object, **kwargs: object) -> NoReturn:
        if not self.holding.holder:
            raise UsageError("this array was lost in a failure on the device. Load a checkpoint.")
        place = "in a callback" if self.holding.holder == "fit" else "after the block"
        raise UsageError(
            f"{self.holding.holder} holds this model's arrays, so they cannot be read here. "
            f"Read them {place}, or in a function under ls.jit."
        )

    __array__ = __jax_array__ = __getitem__ = __setitem__ = __len__ = __iter__ = refuse
    __bool__ = __float__ = __int__ = __neg__ = __lt__ = __gt__ = __pow__ = refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = refuse
    __truediv__ = __rtruediv__ = __matmul__ = __rmatmul__ = __reduce_ex__ = refuse

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        self.refuse()

    def __repr__(self) -> str:
        return f"<array held by {self.holding.holder or 'nothing'}>"
