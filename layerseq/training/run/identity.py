"""Fingerprints of a run's weights, loss, optimizer settings and stream of batches, for resume="same".

Functions cannot be compared across processes, so a checkpoint keeps what they give for fixed inputs. All of
it is compared within a tolerance, so that a run may move to another machine or version of JAX.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec

from layerseq import paths
from layerseq.arrays import Array
from layerseq.autodiff.structure import Parameters, is_frozen
from layerseq.compiler import Chunk, Loop, Placement
from layerseq.devices import put
from layerseq.optim import editing, trials
from layerseq.optim.optimizer import Optimizer, state_in
from layerseq.optim.settings import Signature
from layerseq.training.data.sketch import Sketch, all_match, from_json, sketch_of
from layerseq.training.step.member import Member
from layerseq.training.step.steps import probe_step
from layerseq.upstream import jaxprs
from layerseq.upstream.jaxprs import Equation

_SAMPLED_WEIGHTS = 1 << 14  # of each array


class StateFingerprint(NamedTuple):
    """What a user may have set in a model and its optimizer, and loading a file would overwrite."""

    weights: list[Sketch]
    frozen: list[str]
    hyperparams: list[Sketch]
    scales: list[Sketch]

    @classmethod
    def of(cls, model: nnx.Module, optimizer: Optimizer) -> "StateFingerprint":
        found = Parameters(model, (nnx.Param, optimizer.wrt))
        return cls(
            weights=[sketch_of(_readable(value), _SAMPLED_WEIGHTS) for value in found.values()],
            frozen=frozen_paths(model),
            hyperparams=[sketch_of(_readable(value), 1) for value in optimizer.hyperparams.values()],
            scales=[
                sketch_of(vector, _SAMPLED_WEIGHTS) for vector in editing.scale_settings(state_in(optimizer))
            ],
        )

    @classmethod
    def from_json(cls, items: Sequence[list[Any]]) -> "StateFingerprint":
        weights, frozen, hyperparams, scales = items
        return cls(from_json(weights), frozen, from_json(hyperparams), from_json(scales))

    def difference(self, known: Sequence["StateFingerprint"]) -> str | None:
        """In words, how this differs from the known states; None if it matches one of them."""
        alike = [other for other in known if all_match(self.weights, other.weights)]
        if not alike:
            return (
                "this model starts from other weights than the run in the file. To resume that run, build "
                "the model with the same seed"
            )
        frozen_alike = [other for other in alike if other.frozen == self.frozen]
        if not frozen_alike:
            return frozen_difference(self.frozen, alike[0].frozen)
        if not any(all_match(self.hyperparams, other.hyperparams) for other in frozen_alike):
            return "the optimizer has other hyperparameters, such as its learning rate"
        if not any(all_match(self.scales, other.scales) for other in frozen_alike):
            return "optimizer.scale has set other factors"
        return None


def frozen_paths(model: nnx.Module) -> list[str]:
    """The paths of a model's frozen parameters."""
    parameters = [(parts, node) for parts, node in paths.walk(model) if isinstance(node, nnx.Param)]
    return [paths.join(parts) for parts, node in parameters if is_frozen(node)]


def frozen_difference(ours: list[str], theirs: list[str]) -> str:
    """In words, how the frozen set of this call differs from that of the saved run."""
    path = min(set(ours) ^ set(theirs))
    if path in ours:
        return f"'{path}' is frozen now, and was not in that run"
    return f"'{path}' was frozen in that run, and is not now"


def _readable(array: jax.Array) -> Array:
    """An array that may be split over processes, whole."""
    if array.is_fully_addressable:
        return array
    assert isinstance(array.sharding, NamedSharding)
    return put(array, NamedSharding(array.sharding.mesh, PartitionSpec())).addressable_data(0)


# The loss.

_LOSS_TOLERANCE = 1e-4
_NARROW_LOSS_TOLERANCE = 2e-2  # where it is computed in 16 bits
_LOSS_FLOOR = 1e-6  # of the first loss: one that has all but vanished consists of rounding errors


def sketch_of_loss(member: Member, placement: Placement, example: Chunk, first_loss: float) -> Sketch:
    """The member's training loss on one batch. Nothing changes."""
    assert member.optimizer is not None
    example = example._replace(first=state_in(member.optimizer).updates_made)
    loop = Loop([dataclasses.replace(member, optimizer=None, stopped=False)], placement, trains=False)
    is_narrow = jaxprs.contains(loop.jaxpr_of(probe_step, example), _is_narrow)
    (metrics,) = next(loop.evaluator(probe_step, has_loss=False)(example))
    sketch = sketch_of(metrics["loss"], 1)
    tolerance = _NARROW_LOSS_TOLERANCE if is_narrow else _LOSS_TOLERANCE
    slack = tolerance * max(map(abs, sketch.sums)) + _LOSS_FLOOR * abs(first_loss)
    return sketch._replace(slack=slack)


def _is_narrow(equation: Equation) -> bool:
    dtypes = [getattr(atom.aval, "dtype", np.dtype(bool)) for atom in equation.outvars]
    return any(jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4 for dtype in dtypes)


# The optimizer's settings.

# Each trial's step count, and the size of its gradient and of its weights. The counts find a schedule; tiny
# gradients show an epsilon, growing ones clipping, and large weights a decay.
_TRIALS = (
    (0, 1e-7, 1e-7),
    (5, 1e-7, 1e-7),
    (7, 1e-3, 1e-3),
    (9, 3e-2, 3e-2),
    (11, 1.0, 1.0),
    (37, 1e3, 1.0),
    (113, 1.0, 1e4),
    (547, 1.0, 1.0),
    (2_713, 1.0, 1.0),
    (13_577, 1.0, 1.0),
    (67_891, 1.0, 1.0),
    (339_461, 1.0, 1.0),
)
_UPDATE_TOLERANCE = 1e-3  # Adam's first bias corrections magnify the last bit of a power a thousand times.


def sketches_of_updates(tx: optax.GradientTransformation, signature: Signature) -> list[Sketch]:
    """What a transformation makes of some fixed gradients, for small parameters with these paths."""
    updates = trials.on_small_parameters(functools.partial(_trial_updates, tx), tx, signature)
    sketches = [sketch_of(update, _SAMPLED_WEIGHTS, _UPDATE_TOLERANCE) for update in updates]
    floor = 1e-4 * max(sketch.slack for sketch in sketches)  # for a schedule that has all but ended
    return [sketch._replace(slack=sketch.slack + floor) for sketch in sketches]


def _trial_updates(tx: optax.GradientTransformation, shapes: trials.Shapes) -> list[np.ndarray]:
    state = tx.init(trials.waves(shapes, 1.0, 0))
    updates = []
    for number, (count, gradient_size, weight_size) in enumerate(_TRIALS):
        gradients = trials.waves(shapes, gradient_size, number + 1)
        weights = trials.waves(shapes, weight_size, 0)
        update, state = tx.update(gradients, _at_count(state, count), weights, **trials.extras(tx, gradients))
        updates.append(np.concatenate([np.zeros(0), *map(np.ravel, jax.tree.leaves(update))]))
    return updates


def _at_count(state: optax.OptState, count: int) -> optax.OptState:
    def replaced(where: jax.tree_util.KeyPath, leaf: jax.Array) -> jax.Array:
        if where and paths.key_part(where[-1]) == "count":
            return jax.device_put(np.full(np.shape(leaf), count, jnp.result_type(leaf)))
        return leaf

    return jax.tree.map_with_path(replaced, state)


# A stream of batches, which can be read only in order.

_SAMPLED_NUMBERS = 1 << 12  # of each array


class StreamFingerprint:
    """Sketches of a run's first batch and of its latest ones, by their numbers.

    After a resume some of them come again. If one differs now, `on_mismatch` is called with its number.
    """

    def __init__(self) -> None:
        self.first: Chunk | None = None
        self.on_mismatch: Callable[[int], None] | None = None
        self._sketches: dict[int, list[Sketch]] = {}

    def note(self, chunk: Chunk) -> None:
        """Checks a batch against its saved sketch, if it has one, and keeps its sketch."""
        number = chunk.first
        if self.on_mismatch and not self.fits(chunk):
            self.on_mismatch(number)
        if number == 0:  # The source may refill its arrays.
            leaves = [leaf.copy() if isinstance(leaf, np.ndarray) else leaf for leaf in chunk.leaves]
            self.first = chunk._replace(leaves=leaves)
        self._sketches[number] = _sketches_of(chunk)
        # The latest batch may be left untrained, so the one before it stays too.
        if number > 2:
            self._sketches.pop(number - 2, None)

    def fits(self, chunk: Chunk) -> bool:
        """Whether a batch is the one that is known under its number, if any is."""
        known = self._sketches.get(chunk.first)
        return known is None or all_match(known, _sketches_of(chunk))

    def to_json(self) -> list[Any]:
        """What a checkpoint keeps."""
        return sorted(self._sketches.items())

    def expect(self, saved: list[Any]) -> None:
        """Takes up what a checkpoint kept."""
        self._sketches = {number: from_json(sketches) for number, sketches in saved}

    def agrees_with(self, other: "StreamFingerprint") -> bool:
        """Whether both have seen the same batches."""
        if self._sketches.keys() != other._sketches.keys():
            return False
        return all(all_match(own, other._sketches[number]) for number, own in self._sketches.items())


def _sketches_of(chunk: Chunk) -> list[Sketch]:
    return [sketch_of(leaf[0], _SAMPLED_NUMBERS) for leaf in chunk.leaves]
