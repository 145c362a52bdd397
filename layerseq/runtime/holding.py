"""An array that is held: taken out of its Variables, which have a placeholder meanwhile."""

import operator
from collections.abc import Iterable
from typing import NoReturn

import jax
import jax.numpy as jnp
from flax import nnx

from layerseq.arrays import Placeholder, bytes_of, is_on_host, spread_of, type_of
from layerseq.errors import UsageError
from layerseq.packs import beside, storage
from layerseq.upstream import flax
from layerseq.upstream.jaxprs import ArrayType

# Up to this size, a call leaves the old state beside the new, so that a failure on the device loses nothing.
MOST_BYTES_KEPT = 256 << 20
_FEWEST_BYTES_REUSED = 256 << 10


def is_large(types: Iterable[ArrayType]) -> bool:
    """Whether a state of these types is too large to be kept beside its next version."""
    return sum(map(bytes_of, types)) > MOST_BYTES_KEPT


class HeldError(Exception):
    """A call cannot be made while the arrays that it needs are held."""


class Holding:
    """The array of one Variable, or the pack of several, which have a `Held` in its place."""

    def __init__(self, variables: list[nnx.Variable[jax.Array]], array: jax.Array, holder: str):
        rows = list(map(flax.value_of, variables))
        self.variables = variables
        self.holder = holder  # its name, for errors
        self.array = array
        self.type = type_of(array)
        self.is_worth_reusing = _is_worth_reusing(array)
        self.is_pack = len(variables) > 1
        # Whether nobody else has the array, so that it may be donated.
        self.is_owned = self.is_pack and beside.forget(rows)
        self.is_lost = False
        self._spare: jax.Array | None = None
        self._keeps_spare = False  # whether a call is writing into the spare
        kind = type_of(rows[0])
        self.placeholders = [Held(self, kind) for _ in variables]
        for variable, placeholder in zip(variables, self.placeholders, strict=True):
            flax.set_value(variable, placeholder)

    def replace(self, array: jax.Array, is_owned: bool = True) -> None:
        """Takes a new value. After `take_spare`, the old one is the next spare if nobody else has it."""
        self._spare = None
        if self._keeps_spare and self.is_owned and is_owned:
            self._spare = self.array
        self._keeps_spare = False
        self.array = array
        self.is_owned = is_owned

    def take_spare(self) -> jax.Array:
        """An array to write the next value into. The one that this replaces becomes the next spare."""
        spare = self._spare
        self._spare = None
        self._keeps_spare = True
        if spare is None or spare.is_deleted():
            return storage.copy(self.array)
        return spare

    def own(self) -> None:
        """Makes the array safe to donate."""
        if not self.is_owned:
            self.replace(jax.block_until_ready(storage.copy(jnp.asarray(self.array))))

    def is_intact(self) -> bool:
        """Whether no Variable has been written to."""
        return all(map(operator.is_, map(flax.value_of, self.variables), self.placeholders))

    def was_consumed(self) -> bool:
        """Whether the array was donated to a call that then failed."""
        return isinstance(self.array, jax.Array) and self.array.is_deleted()

    def release(self, keep_pack: bool = False) -> None:
        """Gives the Variables their current arrays. One that was written to keeps what it was given."""
        if self.was_consumed():
            self.is_lost = True
            return
        if not self.is_pack:
            rows = [self.array]
        elif keep_pack:
            rows = beside.split(self.array)
        else:
            rows = storage.unstack(self.array)
        for variable, placeholder, row in zip(self.variables, self.placeholders, rows, strict=True):
            if flax.value_of(variable) is placeholder:
                flax.set_value(variable, row)
        # A holding and its placeholders are a cycle, which would keep the pack until the collector runs.
        del self.array
        self._spare = None
        self.placeholders = []


def _is_worth_reusing(array: jax.Array) -> bool:
    kind = type_of(array)
    if bytes_of(kind) < _FEWEST_BYTES_REUSED or jax.default_backend() != "cpu":
        return False
    is_plain = not (kind.weak_type or spread_of(array) or is_on_host(array))
    return is_plain and isinstance(array, jax.Array)


class Held(Placeholder):
    """Refuses every use, so that nothing reads stale weights."""

    def __init__(self, holding: Holding, kind: ArrayType):
        self.holding = holding
        self.type = kind

    def refuse(self, *args: object, **kwargs: object) -> NoReturn:
        if self.holding.is_lost:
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

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):  # Python and JAX probe for their protocols.
            raise AttributeError(name)
        self.refuse()

    def __repr__(self) -> str:
        if self.holding.is_lost:
            return "<array that was lost>"
        return f"<array held by {self.holding.holder}>"


def require_released(variables: Iterable[nnx.Variable[jax.Array]]) -> None:
    """Raises `HeldError` if one of these Variables is held. `ls.jit` then tries again without holding."""
    if any(type(flax.value_of(variable)) is Held for variable in variables):
        raise HeldError


def current_value(variable: nnx.Variable[jax.Array]) -> jax.Array:
    """The array of a Variable that is in no pack, also while it is held."""
    value = flax.value_of(variable)
    if type(value) is not Held:
        return value
    value.holding.is_owned = False
    return value.holding.array


def set_current_value(variable: nnx.Variable[jax.Array], array: jax.Array) -> None:
    """Sets the array of a Variable that is in no pack. It stays held if it can."""
    value = flax.value_of(variable)
    if type(value) is Held and value.type == type_of(array):
        value.holding.replace(array, is_owned=False)
    else:
        variable.set_raw_value(array)
