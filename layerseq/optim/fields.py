"""What an optimizer holds. The functions of this package work on it, and `Optimizer` is their public face."""

import contextlib
import operator
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import jax
import numpy as np
import optax
from flax import nnx

from layerseq import devices
from layerseq.autodiff.structure import Filter
from layerseq.compiler import Follower
from layerseq.errors import BadTypeError
from layerseq.optim.settings import Edited, Options, Signature
from layerseq.optim.slots import ArrayOrStruct, PieceKey, Skeleton
from layerseq.optim.store import Store
from layerseq.paths import Unseen
from layerseq.upstream.flax import SeesFlattening


class Link(NamedTuple):
    """The very module and Variables that an optimizer last saw."""

    model: nnx.Module | None  # None for a slice that was loaded from a file
    variables: tuple[nnx.Variable[jax.Array], ...]

    def is_of(self, variables: Sequence[nnx.Variable[jax.Array]]) -> bool:
        """Whether these are its Variables, in order."""
        return len(variables) == len(self.variables) and all(map(operator.is_, variables, self.variables))


class Bookmark(Unseen):
    """Where the next `fit` goes on in its data: at the batch that is `offset` past the count of updates."""

    def __init__(self, offset: int = 0, epoch_length: int = 0):
        self.offset = offset  # Batches that were skipped as not finite are no updates.
        self.epoch_length = epoch_length  # of the last data, in batches; 0 if that is unknown
        self.reader: object = None  # an iterable that was left in mid-epoch

    def __reduce__(self) -> tuple[type["Bookmark"], tuple[int, int]]:
        return Bookmark, (self.offset, self.epoch_length)  # An open iterator cannot be copied.


class OptimizerFields(Follower, SeesFlattening):
    """The fields of an `Optimizer`.

    The link, the clock and the bookmark lie in `__slots__`, where Flax does not look: `nnx.state(optimizer)`
    must not hold the model. So Flax's copies have none of them. Flax refuses `__slots__` on its own
    subclasses, hence this base.
    """

    if not TYPE_CHECKING:  # mypy does not see that an `Optimizer` has a `__dict__` for the other fields.
        __slots__ = ("_bookmark", "_clock", "_link")

    tx: optax.GradientTransformation
    wrt: Filter
    _options: Options
    _wide: bool  # whether Optax sees bfloat16 as float32, as it always does float16
    _signature: Signature
    _skeleton: Skeleton
    _edited: Edited
    _store: Store
    _link: Link
    _bookmark: Bookmark
    _clock: nnx.Variable[jax.Array]  # how many updates it has made


def configure(
    optimizer: OptimizerFields, tx: optax.GradientTransformation, wrt: Filter, options: Options
) -> None:
    """Sets all that is no state."""
    if not (callable(getattr(tx, "init", None)) and callable(getattr(tx, "update", None))):
        raise BadTypeError(f"tx must be an Optax transformation, such as optax.adam(1e-3); got {tx!r}.")
    if isinstance(tx, optax.MultiSteps):
        tx = tx.gradient_transformation()
    if isinstance(wrt, list):
        wrt = tuple(wrt)  # Flax hashes static attributes.
    optimizer.tx = tx
    optimizer.wrt = wrt
    optimizer._options = options


def replace_state(
    optimizer: OptimizerFields,
    signature: Signature,
    skeleton: Skeleton,
    pieces: Mapping[PieceKey, ArrayOrStruct],
    edited: Edited,
) -> None:
    """Gives the optimizer this state."""
    optimizer._store = nnx.data(Store(pieces))
    optimizer._signature = signature
    optimizer._skeleton = skeleton
    optimizer._edited = edited


def link_of(optimizer: OptimizerFields) -> Link | None:
    """The optimizer's link; None in a copy that Flax made."""
    return getattr(optimizer, "_link", None)


def set_link(optimizer: OptimizerFields, link: Link) -> None:
    """Makes these the Variables that the state belongs to."""
    object.__setattr__(optimizer, "_link", link)  # Flax's own setter would list it as an attribute.
    clock_of(optimizer)
    bookmark_of(optimizer)
    register(optimizer)


# By their ids, since a subclass may define `==`.
_LINKED: weakref.WeakValueDictionary[int, OptimizerFields] = weakref.WeakValueDictionary()


def register(optimizer: OptimizerFields) -> None:
    """Lets `serving` find an optimizer that has a link."""
    _LINKED[id(optimizer)] = optimizer


def serving(variables: Sequence[nnx.Variable[jax.Array]]) -> list[OptimizerFields]:
    """Every live optimizer that has state for one of these Variables."""
    wanted = set(map(id, variables))
    return [each for each in list(_LINKED.values()) if not wanted.isdisjoint(map(id, each._link.variables))]


def clock_of(optimizer: OptimizerFields) -> nnx.Variable[jax.Array]:
    """The Variable that counts the updates. A copy that Flax made gets one at zero."""
    if not hasattr(optimizer, "_clock"):
        object.__setattr__(optimizer, "_clock", nnx.OptState(devices.full((), 0, np.int32)))
    return optimizer._clock


def bookmark_of(optimizer: OptimizerFields) -> Bookmark:
    """The optimizer's place in the data. A copy that Flax made gets one at its count."""
    if not hasattr(optimizer, "_bookmark"):
        object.__setattr__(optimizer, "_bookmark", Bookmark())
    return optimizer._bookmark


@contextlib.contextmanager
def all_or_nothing(optimizer: OptimizerFields) -> Iterator[None]:
    """Puts the fields back if the block fails."""
    attributes = dict(vars(optimizer))
    link = link_of(optimizer)
    try:
        yield
    except BaseException:
        vars(optimizer).update(attributes)
        if link is not None:
            set_link(optimizer, link)
        raise
