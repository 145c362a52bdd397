"""The state that an optimizer keeps beside Optax's, and what each kind of it does to a step.

To add a kind, write a subclass of `OwnSlots` and put it in `ALL`. The step, edits of layers and of units,
`reset`, `state_of` and files then handle its state with no further change.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from layerseq.arrays import Array, Shape
from layerseq.optim.flags import Flags, where_active
from layerseq.optim.settings import Options, Signature
from layerseq.optim.slots import ArrayOrStruct, PieceKey, working
from layerseq.optim.store import Bucket, BucketArrays
from layerseq.optim.update import Adjust, GroupArrays


class StepContext(NamedTuple):
    """What a step begins with. The lists have an entry for each group of parameters."""

    options: Options
    old: BucketArrays  # the optimizer's state
    order: tuple[str, ...]  # the paths, as `ls.parameters` lists them
    values: list[jax.Array]  # the weights, in the model's own dtypes
    frozen: list[Flags]
    weight: jax.Array | None  # of this tangent among those that are accumulated


class Stepped(NamedTuple):
    """The new weights of each group, and the new state."""

    values: list[jax.Array]
    state: dict[Bucket, jax.Array]


class Rest(Protocol):
    """The rest of a step: the kinds that come later in `ALL`, and then Optax."""

    def __call__(self, groups: list[GroupArrays], adjust: Adjust | None = None) -> Stepped:
        """`adjust` may change each group's update before that is added to its weights."""


class OwnSlots:
    """One kind of state. Only `names` and `step` have no default."""

    names: tuple[str, ...]
    copies_weights = False  # If so, new units start it from their weights, and an edit may add or drop it.
    outlasts_reset = False  # whether it is the user's setting, which `Optimizer.reset` leaves

    def step(self, context: StepContext, groups: list[GroupArrays], rest: Rest) -> Stepped:
        """Calls `rest` once, and adds the new value of each of its own buckets to the result.

        It may change the gradients on the way in, and the weights on the way out. It is called only if the
        optimizer has some of its state.
        """
        raise NotImplementedError

    def initial(
        self, weights: Mapping[str, jax.Array], options: Options, wide: bool
    ) -> dict[PieceKey, jax.Array]:
        """The pieces that a new optimizer has for these weights."""
        return {}

    def added_later(self, signature: Signature) -> dict[PieceKey, Shape]:
        """The pieces that `initial` does not make, but that an optimizer and its file may have."""
        return {}

    def after_edit(
        self, shared: Mapping[str, ArrayOrStruct], sources: Sequence[int | None]
    ) -> dict[str, jax.Array]:
        """Its state among that of no one parameter, once they come from these old positions or are new."""
        return {}

    def for_new_units(self, weights: Array) -> np.ndarray:
        """What fills the entries of units that are added or reset, and now have these weights."""
        return np.asarray(weights) if self.copies_weights else np.zeros(())

    def shown(self, slot: str, piece: jax.Array, weights: jax.Array | None) -> jax.Array | None:
        """What `Optimizer.state_of` shows of a piece; None to hide it."""
        return piece

    def is_blank(self, slot: str, piece: np.ndarray) -> bool:
        """Whether nothing is lost with a piece."""
        return not piece.any()


class Master(OwnSlots):
    """Float32 copies of 16-bit weights, without which small updates are rounded away."""

    NAME = "master"
    names = (NAME,)
    copies_weights = True

    def initial(
        self, weights: Mapping[str, jax.Array], options: Options, wide: bool
    ) -> dict[PieceKey, jax.Array]:
        narrow = {
            path: value for path, value in weights.items() if options.master and value.dtype.itemsize < 4
        }
        return {(self.NAME, path): value.astype(jnp.float32) for path, value in narrow.items()}

    def step(self, context: StepContext, groups: list[GroupArrays], rest: Rest) -> Stepped:
        widened = []
        for group, value in zip(groups, context.values, strict=True):
            master = context.old.of_group(self.NAME, group.paths)
            if master is not None:
                # A row that no longer equals its master was written to from outside, and that write counts.
                is_ours = jnp.all(master.astype(value.dtype) == value, _axes_of_a_row(group), keepdims=True)
                group = group._replace(value=jnp.where(is_ours, master, value.astype(master.dtype)))
            widened.append(group)
        values, state = rest(widened)
        for group, value in zip(groups, values, strict=True):
            state.update(context.old.by_bucket(self.NAME, group.paths, value))
        return Stepped(values, state)

    def is_blank(self, slot: str, piece: np.ndarray) -> bool:
        return True


class Accumulator(OwnSlots):
    """Gathers several tangents before one update. Optax cannot do it, since it cannot tell idle from zero."""

    _SUM = "accumulate/sum"  # of a parameter's gradients since the last update
    _USED = "accumulate/used"  # whether any of them was used
    CALLS = "accumulate/calls"  # how many tangents there were
    WEIGHT = "accumulate/weight"  # the sum of their weights, and the keyword of `update` for one of those
    names = (_SUM, _USED, CALLS, WEIGHT)

    def initial(
        self, weights: Mapping[str, jax.Array], options: Options, wide: bool
    ) -> dict[PieceKey, jax.Array]:
        if options.accumulate == 1:
            return {}
        pieces: dict[PieceKey, jax.Array] = {(self.CALLS, None): jnp.zeros((), jnp.int32)}
        pieces[self.WEIGHT, None] = jnp.zeros((), jnp.float32)
        unused = jnp.zeros((), bool)
        for path, value in weights.items():
            dtype = jnp.promote_types(value.dtype, jnp.float32)  # A sum in 16 bits would lose small terms.
            pieces[self._SUM, path] = jnp.zeros_like(value, dtype)
            pieces[self._USED, path] = unused
        return pieces

    def step(self, context: StepContext, groups: list[GroupArrays], rest: Rest) -> Stepped:
        old, weight = context.old, context.weight
        calls = old[Bucket.shared(self.CALLS)] + 1
        is_due = calls == context.options.accumulate
        weights = old[Bucket.shared(self.WEIGHT)] + (1 if weight is None else weight.astype(jnp.float32))
        own = {
            Bucket.shared(self.CALLS): jnp.where(is_due, 0, calls),
            Bucket.shared(self.WEIGHT): jnp.where(is_due, 0, weights),
        }
        divisor = jnp.where(weights == 0, 1, weights)
        means = []
        for group, is_frozen in zip(groups, context.frozen, strict=True):
            sum_bucket, used_bucket = Bucket(self._SUM, group.paths), Bucket(self._USED, group.paths)
            total = old[sum_bucket]
            gradient = group.gradient.astype(total.dtype)
            if weight is not None:
                gradient = gradient * weight.astype(total.dtype)
            total = where_active(group.active, total + gradient, total, group.stacked)
            # `active` is a vector, but the stored flag of a lone parameter is a scalar.
            used = (old[used_bucket].reshape(-1) | group.active).reshape(old[used_bucket].shape)
            own[sum_bucket] = jnp.where(is_due, 0, total)
            own[used_bucket] = used & ~is_due
            mean = (total / divisor).astype(group.gradient.dtype)
            means.append(group._replace(gradient=mean, active=used.reshape(-1) & jnp.logical_not(is_frozen)))

        # The update is made at every call, and kept only when it is due.
        values, state = rest(means)
        values = [jnp.where(is_due, value, group.value) for value, group in zip(values, groups, strict=True)]
        state = {bucket: jnp.where(is_due, array, old[bucket]) for bucket, array in state.items()}
        return Stepped(values, state | own)


class Average(OwnSlots):
    """The mean of the weights after each update, in which each counts `ema` times as much as the next.

    It is -0.0 for a parameter that has stood still so far, whose weights may be assigned long after it is
    made. A real average is that only where its weight is zero too, so this mark needs no flag beside it.
    """

    NAME = "ema"
    UPDATES = "ema/updates"  # how many the mean is over. As a float, it stops growing at `MOST_UPDATES`.
    MOST_UPDATES = 2.0**24
    names = (NAME, UPDATES)
    copies_weights = True

    def initial(
        self, weights: Mapping[str, jax.Array], options: Options, wide: bool
    ) -> dict[PieceKey, jax.Array]:
        if options.ema is None:
            return {}
        # An average in 16 bits would round its small steps away.
        widened = {path: working(value, wide=True) for path, value in weights.items()}
        pieces: dict[PieceKey, jax.Array] = {}
        for path, value in widened.items():
            pieces[self.NAME, path] = jnp.full_like(value, -0.0, value.dtype)
            pieces[self.UPDATES, path] = jnp.zeros((), jnp.float32)
        return pieces

    def step(self, context: StepContext, groups: list[GroupArrays], rest: Rest) -> Stepped:
        values, state = rest(groups)
        old, decay = context.old, context.options.ema or 0
        log_decay = math.log(decay) if decay else -math.inf
        for group, value in zip(groups, values, strict=True):
            updates = old.of_group(self.UPDATES, group.paths)
            assert updates is not None
            state.update(old.by_bucket(self.UPDATES, group.paths, updates + 1))
            wide = jnp.promote_types(jnp.finfo(value.dtype).dtype, jnp.float32)
            share = (1 - decay) / -jnp.expm1((updates.astype(wide) + 1) * log_decay)
            shares = dict(
                old.by_bucket(self.NAME, group.paths, jnp.expand_dims(share, _axes_of_a_row(group)))
            )
            before = dict(old.by_bucket(self.NAME, group.paths, group.value))
            for bucket, weights in old.by_bucket(self.NAME, group.paths, value):
                average = self.started(old[bucket], before[bucket])
                # In this form, the average of a weight that never moves keeps its bits.
                change = shares[bucket] * (weights.astype(average.dtype) - average)
                state[bucket] = average + change.astype(average.dtype)
        return Stepped(values, state)

    @staticmethod
    def started(average: jax.Array, weights: jax.Array) -> jax.Array:
        """The average, which is the weights themselves until the first step."""
        is_waiting = (average == 0) & jnp.signbit(jnp.real(average))
        # As a sum, it is seen to pass an infinity on, and `fit` need not check it after each step.
        return average + jnp.where(is_waiting, weights.astype(average.dtype), 0)

    def shown(self, slot: str, piece: jax.Array, weights: jax.Array | None) -> jax.Array | None:
        if weights is None or slot == self.UPDATES:
            return piece
        return self.started(piece, weights)

    def is_blank(self, slot: str, piece: np.ndarray) -> bool:
        return slot == self.UPDATES or not piece.any()


class Masks(OwnSlots):
    """Which entries of each parameter may be other than zero. `Optimizer.mask` sets them."""

    NAME = "mask"
    names = (NAME,)
    outlasts_reset = True

    def added_later(self, signature: Signature) -> dict[PieceKey, Shape]:
        return _for_each_weight(self.NAME, signature)

    def step(self, context: StepContext, groups: list[GroupArrays], rest: Rest) -> Stepped:
        masks = [context.old.of_group(self.NAME, group.paths, missing=True) for group in groups]
        masked = [
            group._replace(value=self.applied(keep, group.value), gradient=self.applied(keep, group.gradient))
            for keep, group in zip(masks, groups, strict=True)
        ]
        # Old momentum would move the other entries, and so would a transformation that mixes them.
        values, state = rest(masked, lambda number, update: self.applied(masks[number], update))
        state.update({bucket: keep for bucket, keep in context.old.items() if bucket.slot == self.NAME})
        return Stepped(values, state)

    @staticmethod
    def applied(keep: jax.Array | None, array: jax.Array) -> jax.Array:
        """The array with zeros outside the mask."""
        return array if keep is None else jnp.where(keep, array, jnp.zeros_like(array))

    def for_new_units(self, weights: Array) -> np.ndarray:
        return np.ones(())

    def is_blank(self, slot: str, piece: np.ndarray) -> bool:
        return bool(piece.all())


class Scales(OwnSlots):
    """Each parameter's multiple of its updates, which `Optimizer.scale` sets.

    They are three vectors with an entry for each parameter, in the order of the paths. So they cost a packed
    run one gather, and a new value compiles nothing.
    """

    FACTOR = "scale/factor"
    WARMUP = "scale/warmup"
    STEPS = "scale/steps"  # how many of the warm-up's steps the parameter has taken
    names = (FACTOR, WARMUP, STEPS)
    outlasts_reset = True

    @classmethod
    def neutral(cls, count: int) -> dict[str, np.ndarray]:
        """The scales that change nothing."""
        ones = np.ones(count, jax.dtypes.canonicalize_dtype(float))
        return {cls.FACTOR: ones, cls.WARMUP: np.zeros(count, np.int32), cls.STEPS: np.zeros(count, np.int32)}

    def added_later(self, signature: Signature) -> dict[PieceKey, Shape]:
        return {(name, None): (len(signature.shapes),) for name in self.names}

    def step(self, context: StepContext, groups: list[GroupArrays], rest: Rest) -> Stepped:
        buckets = [Bucket.shared(name) for name in self.names]
        factor, warmup, steps = (context.old[bucket] for bucket in buckets)
        rising = factor * steps.astype(factor.dtype) / jnp.maximum(warmup, 1).astype(factor.dtype)
        present = jnp.where(steps < warmup, rising, factor)
        position = {path: number for number, path in enumerate(context.order)}
        positions = [np.array([position[path] for path in group.paths]) for group in groups]

        def scaled(number: int, update: jax.Array) -> jax.Array:
            factors = present[positions[number]].astype(update.dtype)
            if groups[number].stacked:
                return update * factors.reshape(-1, *[1] * (update.ndim - 1))
            return update * factors[0]

        values, state = rest(groups, scaled)
        if groups:
            took_part = jnp.concatenate(
                [jnp.broadcast_to(group.active, len(group.paths)) for group in groups]
            )
            steps = jnp.minimum(steps + took_part[np.argsort(np.concatenate(positions))], warmup)
        return Stepped(values, state | dict(zip(buckets, (factor, warmup, steps), strict=True)))

    def after_edit(
        self, shared: Mapping[str, ArrayOrStruct], sources: Sequence[int | None]
    ) -> dict[str, jax.Array]:
        if self.FACTOR not in shared:
            return {}
        is_new = np.array([source is None for source in sources], bool)
        positions = np.array([source or 0 for source in sources], int)  # A new one's is never used.
        fresh = self.neutral(len(sources))
        if is_new.all():
            return {name: jnp.asarray(fresh[name]) for name in self.names}
        return {
            name: jnp.where(is_new, fresh[name], jnp.asarray(shared[name])[positions]) for name in self.names
        }


class Young(OwnSlots):
    """Keeps the steps of units that were added or reset in mid-training as small as those of the old ones.

    Zero second moments beside an old count make steps 3 to 6 times too large. The old units' moments are no
    cure either: a new unit's gradients are far smaller, so its steps would be a tenth of theirs for a
    thousand steps. So its moments start at zero, and for a while its steps are held to the old weights' size.
    """

    NAME = "young"  # for each weight, how many more steps it is held
    names = (NAME,)
    # By then, Adam's second moment at its usual decay has come within 15% of its true value.
    STEPS = np.int16(2000)

    def added_later(self, signature: Signature) -> dict[PieceKey, Shape]:
        return _for_each_weight(self.NAME, signature)

    def step(self, context: StepContext, groups: list[GroupArrays], rest: Rest) -> Stepped:
        steps_left = [context.old.of_group(self.NAME, group.paths) for group in groups]

        def held(number: int, update: jax.Array) -> jax.Array:
            left = steps_left[number]
            return update if left is None else _held(update, left > 0, _axes_of_a_row(groups[number]))

        values, state = rest(groups, held)
        for group, left in zip(groups, steps_left, strict=True):
            if left is not None:
                left = where_active(group.active, jnp.maximum(left - 1, 0), left, group.stacked)
                state.update(context.old.by_bucket(self.NAME, group.paths, left))
        return Stepped(values, state)

    def for_new_units(self, weights: Array) -> np.ndarray:
        return np.asarray(self.STEPS)

    def shown(self, slot: str, piece: jax.Array, weights: jax.Array | None) -> None:
        return None


def _for_each_weight(slot: str, signature: Signature) -> dict[PieceKey, Shape]:
    pairs = zip(signature.structure.paths, signature.shapes, strict=True)
    return {(slot, path): shape for path, (shape, _) in pairs}


def _held(update: jax.Array, is_young: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    """The update, in which the young weights have no larger a root mean square and maximum than the old."""
    size = jnp.abs(update).astype(jnp.promote_types(jnp.real(update).dtype, jnp.float32))

    def root_mean_square(among: jax.Array) -> jax.Array:
        count = jnp.maximum(among.sum(axes, keepdims=True), 1)
        return jnp.sqrt(jnp.where(among, size**2, 0).sum(axes, keepdims=True) / count.astype(size.dtype))

    largest_old = jnp.where(is_young, 0, size).max(axes, keepdims=True)
    by_mean = _at_most_one(root_mean_square(~is_young), root_mean_square(is_young))
    by_maximum = _at_most_one(largest_old, size)
    factor = jnp.minimum(by_mean, by_maximum)
    # Old weights that stand still are no measure.
    return jnp.where(is_young & (largest_old > 0), update * factor.astype(update.dtype), update)


def _at_most_one(limit: jax.Array, size: jax.Array) -> jax.Array:
    """The factor that brings `size` down to `limit`, or 1 if it is not above that."""
    is_above = size > limit
    return jnp.where(is_above, limit / jnp.where(is_above, size, 1), 1)


def _axes_of_a_row(group: GroupArrays) -> tuple[int, ...]:
    return tuple(range(1 if group.stacked else 0, group.value.ndim))


# Each wraps the step of those after it. So all that follow the accumulator act only when an update is due.
ALL: tuple[OwnSlots, ...] = (Master(), Accumulator(), Average(), Masks(), Scales(), Young())
BY_NAME = {name: kind for kind in ALL for name in kind.names}


def kind_of(slot: str) -> OwnSlots:
    """The kind of a slot. One of Optax's has the defaults."""
    return BY_NAME.get(slot) or OwnSlots()


def added_later(signature: Signature) -> dict[PieceKey, Shape]:
    """The pieces of every kind that a new optimizer lacks, and an older one may have."""
    return {key: shape for kind in ALL for key, shape in kind.added_later(signature).items()}


def around(
    optax_step: Callable[[list[GroupArrays], Adjust], Stepped],
    context: StepContext,
    groups: list[GroupArrays],
) -> Stepped:
    """`optax_step`, inside the step of each kind that the optimizer has state of."""
    present = {bucket.slot for bucket in context.old}
    kinds = [kind for kind in ALL if not present.isdisjoint(kind.names)]

    def run(depth: int, outer: Adjust, groups: list[GroupArrays], own: Adjust | None = None) -> Stepped:
        def adjust(number: int, update: jax.Array) -> jax.Array:
            return outer(number, update if own is None else own(number, update))

        if depth == len(kinds):
            return optax_step(groups, adjust)
        return kinds[depth].step(context, groups, functools.partial(run, depth + 1, adjust))

    return run(0, lambda number, update: update, groups)
