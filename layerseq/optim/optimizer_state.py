"""`OptimizerState`: all that an optimizer holds, as one value. The functions here take and give it."""

import dataclasses
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, NoReturn, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from layerseq import devices
from layerseq.autodiff.structure import Filter, Structure
from layerseq.compiler import current_value
from layerseq.errors import BadTypeError, UsageError
from layerseq.optim.settings import Edited, Options, Signature
from layerseq.optim.slots import ArrayOrStruct, PieceKey, Skeleton
from layerseq.optim.store import Store
from layerseq.paths import Unseen


def _refuse(*args: object, **kwargs: object) -> NoReturn:
    raise UsageError(
        "this optimizer was loaded without its Optax transformation, which is code and so is in no file. "
        "Load it again with tx=optax.adam(...), or with into=(model, optimizer)."
    )


# The transformation of an optimizer that was loaded without tx=.
MISSING = optax.GradientTransformation(_refuse, _refuse)


class Link(NamedTuple):
    """The very module and Variables that an optimizer last saw."""

    model: nnx.Module | None  # None for a slice that was loaded from a file
    variables: tuple[nnx.Variable[jax.Array], ...]

    def is_of(self, variables: Sequence[nnx.Variable[jax.Array]]) -> bool:
        """Whether these are its Variables, in order."""
        return len(variables) == len(self.variables) and all(map(operator.is_, variables, self.variables))


class Bookmark(Unseen):
    """Where the next `fit` goes on in its data: at the batch that is `offset` past the count of updates."""

    def __init__(self, offset: int = 0, epoch_length: int = 0, has_own_steps: bool = False):
        self.offset = offset  # Batches that were skipped as not finite are no updates.
        self.epoch_length = epoch_length  # of the last data, in batches; 0 if that is unknown
        self.has_own_steps = has_own_steps  # If so, the count is of calls of a `train_step`, not of updates.
        self.reader: object = None  # an iterable that was left in mid-epoch
        self.run: tuple[object, int] | None = None  # its last run with a checkpoint, and its number in that

    def __reduce__(self) -> tuple[type["Bookmark"], tuple[int, int, bool]]:
        # An open iterator cannot be copied.
        return Bookmark, (self.offset, self.epoch_length, self.has_own_steps)


@dataclasses.dataclass(frozen=True, eq=False)
class OptimizerState:
    """An edit gives a new value, with a new `store`. A step only writes to the Variables in it."""

    tx: optax.GradientTransformation
    wrt: Filter
    options: Options
    wide: bool  # whether Optax sees bfloat16 as float32, as it always does float16
    signature: Signature  # the parameters that it has state for
    skeleton: Skeleton  # the shape of Optax's state
    edited: Edited
    store: Store
    # A copy that Flax has made lacks these three.
    link: Link | None = None
    clock: nnx.Variable[jax.Array] | None = None  # counts the updates
    bookmark: Bookmark = dataclasses.field(default_factory=Bookmark)

    @classmethod
    def empty(cls, tx: optax.GradientTransformation, wrt: Filter, options: Options) -> Self:
        """That of an optimizer without parameters."""
        if not (callable(getattr(tx, "init", None)) and callable(getattr(tx, "update", None))):
            raise BadTypeError(f"tx must be an Optax transformation, such as optax.adam(1e-3); got {tx!r}.")
        if isinstance(tx, optax.MultiSteps):
            tx = tx.gradient_transformation()
        if isinstance(wrt, list):
            wrt = tuple(wrt)  # Flax hashes static attributes.
        signature = Signature(Structure((), {}), ())
        return cls(tx, wrt, options, False, signature, Skeleton(None, (), ()), Edited(), Store({}))

    def require_transformation(self) -> None:
        """Raises if it was loaded without one."""
        if self.tx is MISSING:
            _refuse()

    def replace(self, **fields: Any) -> Self:
        """The same, but for these fields."""
        return dataclasses.replace(self, **fields)

    def with_pieces(self, pieces: Mapping[PieceKey, ArrayOrStruct], **fields: Any) -> Self:
        """The same, with a new store of these pieces."""
        return self.replace(store=Store(pieces), **fields)

    def with_clock(self) -> Self:
        """The same, with a clock at zero if it has none."""
        if self.clock is not None:
            return self
        return self.replace(clock=nnx.OptState(devices.full((), 0, np.int32)))

    @property
    def paths(self) -> tuple[str, ...]:
        """Those of its parameters."""
        return self.signature.structure.paths

    @property
    def count(self) -> jax.Array:
        """How many updates it has made, as an array that may be traced."""
        return jnp.int32(0) if self.clock is None else self.clock.get_raw_value()

    @property
    def updates_made(self) -> int:
        """The same as a number. It can be read while the arrays are held."""
        if self.clock is None:
            return 0
        return int(jax.device_get(current_value(self.clock).addressable_data(0)))

    def set_count(self, count: jax.Array) -> None:
        """Sets the clock, if it has one."""
        if self.clock is not None:
            self.clock.set_raw_value(count)

    def catch_up(self) -> None:
        """Sets the clock to Optax's own step counts if those are ahead, as after steps under `nnx.jit`."""
        if self.bookmark.has_own_steps:
            return
        slots = {leaf.slot for leaf in self.skeleton.leaves if leaf.slot.endswith("count")}
        most = 0
        for bucket, variable in zip(self.store.index.buckets, self.store.variables, strict=True):
            if bucket.slot not in slots:
                continue
            counts = current_value(variable)
            if jnp.issubdtype(counts.dtype, jnp.integer):
                most = int(jax.device_get(counts.addressable_data(0)).max(initial=most))
        if most > self.updates_made:
            self.set_count(jnp.int32(most))
