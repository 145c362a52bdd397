"""An array that is held: taken out of its Variables, which have a placeholder meanwhile.

A placeholder belongs to one Variable and one step. Flax copies it like an array, in `nnx.clone` and
`nnx.update`, and cannot be stopped. So a copy is an error where it is used, and never replaces real weights.
"""

import operator
from collections.abc import Callable, Iterable

import jax
import jax.numpy as jnp
from flax import nnx

from layerseq.arrays import Unreadable, bytes_of, is_on_host, spread_of, type_of
from layerseq.compiler.packs import beside, storage
from layerseq.errors import UsageError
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
        # While the call that makes the array may still fail, this waits for it. See `pending.py`.
        self.confirm: Callable[[], None] | None = None
        self._spare: jax.Array | None = None
        self._keeps_spare = False  # whether a call is writing into the spare
        self._row_type = type_of(rows[0])
        self.placeholders = self.new_placeholders()
        for variable, placeholder in zip(variables, self.placeholders, strict=True):
            flax.set_value(variable, placeholder)

    def new_placeholders(self) -> "list[Held]":
        """Placeholders for `renew`. They can be made while the device works."""
        return [Held(self, row, self._row_type) for row in range(len(self.variables))]

    def renew(self, placeholders: "list[Held]") -> None:
        """After a step, outdates all copies of the present placeholders."""
        for variable, old, new in zip(self.variables, self.placeholders, placeholders, strict=True):
            if flax.value_of(variable) is old:
                flax.set_value(variable, new)
        self.placeholders = placeholders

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

    def has_copies(self) -> bool:
        """Whether a copy of some placeholder has been written to one of its Variables."""
        values = map(flax.value_of, self.variables)
        pairs = zip(values, self.placeholders, strict=True)
        return any(type(value) is Held and value is not own for value, own in pairs)

    def was_consumed(self) -> bool:
        """Whether the array was donated to a call that then failed."""
        return isinstance(self.array, jax.Array) and self.array.is_deleted()

    def release(self, keep_pack: bool = False) -> None:
        """Gives the Variables their current arrays. One that was given an array meanwhile keeps that."""
        if self.was_consumed():
            self.is_lost = True
            return
        if not self.is_pack:
            rows = [self.array]
        elif keep_pack:
            rows = beside.split(self.array)
        else:
            rows = storage.unstack(self.array)
        for variable, row in zip(self.variables, rows, strict=True):
            if type(flax.value_of(variable)) is Held:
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


class Held(Unreadable):
    """Stands for one row of a holding, from one step to the next."""

    def __init__(self, holding: Holding, row: int, kind: ArrayType):
        self.holding = holding
        self.row = row
        self.type = kind

    def _is_current(self) -> bool:
        return bool(self.holding.placeholders) and self.holding.placeholders[self.row] is self

    def is_in(self, variable: object) -> bool:
        """Whether it is the present placeholder of this very Variable, and no copy."""
        return self._is_current() and self.holding.variables[self.row] is variable

    def error(self) -> UsageError:
        if self.holding.is_lost:
            return UsageError("this array was lost in a failure on the device. Load a checkpoint.")
        if not self._is_current():
            return copy_error("this array", self.holding.holder)
        place = "in a callback" if self.holding.holder == "fit" else "after the block"
        return UsageError(
            f"{self.holding.holder} holds this model's arrays, so they cannot be read here. "
            f"Read them {place}, or in a function under ls.jit."
        )

    def __repr__(self) -> str:
        if self.holding.is_lost:
            return "<array that was lost>"
        return f"<array held by {self.holding.holder}>"


def copy_error(what: str, holder: str) -> UsageError:
    """The error for a copy of a placeholder."""
    way = "Copy weights in a callback."
    if holder != "fit":
        way = (
            "In the block, copy under ls.jit: ls.jit(nnx.clone)(model), or a compiled function that calls "
            "nnx.update(target, nnx.state(model))."
        )
    return UsageError(
        f"{what} was copied from a model while {holder} held its arrays, so it has no values. {way}"
    )


def current_value(variable: nnx.Variable[jax.Array]) -> jax.Array:
    """The array of a Variable that is in no pack, also while it is held."""
    value = flax.value_of(variable)
    if type(value) is not Held:
        return value
    if not value.is_in(variable):
        value.refuse()
    if value.holding.confirm is not None:
        value.holding.confirm()
    value.holding.is_owned = False
    return value.holding.array


def set_current_value(variable: nnx.Variable[jax.Array], array: jax.Array) -> None:
    """Sets the array of a Variable that is in no pack. It stays held if it can."""
    value = flax.value_of(variable)
    if type(value) is Held and value.is_in(variable) and value.type == type_of(array):
        if value.holding.confirm is not None:
            value.holding.confirm()
        value.holding.replace(array, is_owned=False)
        value.holding.renew(value.holding.new_placeholders())
    else:
        variable.set_raw_value(array)
