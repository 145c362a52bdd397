"""What makes a run the same run: its settings, its data, its first arrays, its loss and its update.

Functions cannot be compared across processes, but their traces can. Tracing compiles nothing and calls no
callback. Arrays are compared within rounding, so that a run may move to another machine.
"""

import contextlib
import functools
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import flax
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from layerseq import paths
from layerseq.arrays import Array, is_array_type
from layerseq.autodiff.structure import Parameters, is_frozen
from layerseq.compiler import Chunk, Graph, Placement
from layerseq.generators import is_unseeded
from layerseq.optim import editing, trials
from layerseq.optim.masks import masks_of
from layerseq.optim.optimizer import Optimizer, adopt, state_in
from layerseq.training.data.chunks import NUMBERS_OF_A_BATCH, NUMBERS_OF_AN_ARRAY, Source
from layerseq.training.data.journal import Journal
from layerseq.training.data.sketch import NOTHING, Sketch, Sketcher, all_match, from_json, sketch_of
from layerseq.training.data.slicing import Arrays
from layerseq.training.run.schedule import Schedule
from layerseq.training.run.stopping import EarlyStopping
from layerseq.training.step.computation import Computation
from layerseq.training.step.looking import own_leaves, trace_of
from layerseq.training.step.member import Member
from layerseq.training.step.steps import (
    Optimizers,
    optimizers_in,
    trained_part,
    validation_step,
    wanted_keywords,
)
from layerseq.training.step.updates import train_step
from layerseq.upstream.optax import is_uniform
from layerseq.upstream.signals import uninterrupted
from layerseq.version import VERSION

_SAMPLED_WEIGHTS = 1 << 14  # of each array
_SAMPLED_BATCHES = 256


class Start(NamedTuple):
    """What a script gives `fit` in a model and its optimizer, and loading a file would overwrite."""

    arrays: dict[str, Sketch]
    frozen: list[str]
    hyperparams: list[Sketch]
    scales: list[Sketch]
    masks: list[Sketch]
    loss: Computation | None = None  # A callback may change it later, as when it anneals a weight.

    @classmethod
    def of(cls, model: nnx.Module, optimizer: Optimizers) -> "Start":
        return cls.with_arrays(model, optimizer, _arrays_in(model), sketch_of)

    @classmethod
    def with_arrays(
        cls, model: nnx.Module, optimizer: Optimizers, arrays: dict[str, Array], sketch: Sketcher
    ) -> "Start":
        found = Parameters(model, nnx.Param)
        named = zip(found.structure.paths, found.variables, strict=True)
        optimizers = optimizers_in(optimizer)
        scales = [vector for each in optimizers for vector in editing.scale_settings(state_in(each))]
        masks = [keep for each in optimizers for _, keep in sorted(masks_of(state_in(each)).items())]
        return cls(
            arrays={path: sketch(array, _SAMPLED_WEIGHTS) for path, array in arrays.items()},
            frozen=[path for path, variable in named if is_frozen(variable)],
            hyperparams=[sketch(value, 1) for each in optimizers for value in each.hyperparams.values()],
            scales=[sketch(vector, _SAMPLED_WEIGHTS) for vector in scales],
            masks=[sketch(keep, _SAMPLED_WEIGHTS) for keep in masks],
        )

    @classmethod
    def from_json(cls, items: Sequence[Any]) -> "Start":
        arrays, frozen, hyperparams, scales, masks, loss = items
        named = dict(zip(arrays, from_json(arrays.values()), strict=True))
        settings = from_json(hyperparams), from_json(scales), from_json(masks)
        return cls(named, frozen, *settings, Computation.from_json(loss))

    def other_array(self, other: "Start") -> str | None:
        """The path of an array that is not as in `other`, or None."""
        for path in {**self.arrays, **other.arrays}:
            if path not in self.arrays or path not in other.arrays:
                return path
            if not self.arrays[path].matches(other.arrays[path]):
                return path
        return None

    def difference(self, known: Sequence["Start"]) -> str | None:
        """In words, how this differs from the known states, of which the run's first comes first; or None."""
        alike = [other for other in known if self.other_array(other) is None]
        if not alike:
            return (
                f"this model starts from other weights than the run in the file, as in "
                f"'{self.other_array(known[0])}'. To resume that run, build the model as it did, with the "
                "same seed"
            )
        if not any(other.frozen == self.frozen for other in alike):
            return self.frozen_difference(alike[0])
        if not any(all_match(self.hyperparams, other.hyperparams) for other in known):
            return "the optimizer has other hyperparameters, such as its learning rate"
        if not any(all_match(self.scales, other.scales) for other in alike):
            return "optimizer.scale has set other factors"
        if not any(all_match(self.masks, other.masks) for other in alike):
            return "optimizer.mask has set other masks"
        return None

    def frozen_difference(self, saved: "Start") -> str:
        """In words, how the frozen set of this call differs from that of the saved run."""
        path = min(set(self.frozen) ^ set(saved.frozen))
        if path in self.frozen:
            return f"'{path}' is frozen now, and was not in that run"
        return f"'{path}' was frozen in that run, and is not now"


def _arrays_in(model: nnx.Module) -> dict[str, Array]:
    """Weights, statistics, random streams and fixed arrays, in Variables or not."""
    arrays = {}

    def note(parts: paths.Parts, value: Any) -> None:
        if isinstance(value, jax.Array | np.ndarray):
            arrays[paths.join(parts)] = value

    for parts, node in paths.walk(model, note):
        if isinstance(node, nnx.Variable) and not (isinstance(node, nnx.Intermediate) or is_unseeded(node)):
            value = node.get_raw_value()
            if is_array_type(type(value)):
                note(parts, value if isinstance(value, jax.Array) else np.asarray(value))
    return arrays


def versions() -> list[str]:
    """Those of the libraries that a trace depends on."""
    return [jax.__version__, flax.__version__, optax.__version__, VERSION]


class Identity:
    """Describes a run as it is now. A trace serves until something in its reach changes."""

    def __init__(
        self,
        schedule: Schedule,
        first: Member,
        stoppers: Sequence[EarlyStopping],
        placement: Placement,
        journal: Journal,
    ):
        self._schedule = schedule
        self._first = first  # The members share their loss.
        self._stoppers = stoppers
        self._placement = placement
        self._journal = journal
        self._sketches: dict[str, Sketch] = {}  # by the name of the source
        self._example: Chunk | None = None
        self._held_out_example: Chunk | None = None
        self._traced: dict[Hashable, tuple[Hashable, list[object], Computation]] = {}

    def settings(self) -> dict[str, object]:
        """The arguments that decide the result, besides those in the schedule's `order`."""
        schedule = self._schedule
        stoppers = [
            f"EarlyStopping({each.monitor!r}, {each.patience}, {each.mode!r}, {each.restore_best})"
            for each in self._stoppers
        ]
        functions = filter(None, [self._first.loss_fn, self._first.own_step])
        return {
            "number of batches in an epoch": schedule.train.steps,
            "early stopping": ", ".join(stoppers) or None,
            "every": schedule.every if stoppers else None,  # Patience counts pauses.
            "seed": schedule.seed if any("key" in wanted_keywords(each) for each in functions) else None,
        }

    def sketch_of(self, source: Source | None) -> Sketch | None:
        """That of some data, read with the run's first random numbers. The journal has a stream's."""
        if source is None or (source is self._schedule.train and not source.is_indexed):
            return None
        if source.name not in self._sketches or source.is_exposed:
            most = NUMBERS_OF_AN_ARRAY if isinstance(source, Arrays) else NUMBERS_OF_A_BATCH
            with source.generators.unmoved(self._journal.first_positions):
                sketches = (sketch_of(array, most) for array in source.samples(_SAMPLED_BATCHES))
                self._sketches[source.name] = NOTHING.followed_by(sketches)
        return self._sketches[source.name]

    def loss(self) -> Computation | None:
        """The loss, or the user's own step, as it is now; None if no batch has been read."""
        member, batch = self._first, self._batch()
        if batch is None:
            return None
        with Graph.LOCK:
            graph = _reach_of(member)
        own = set(own_leaves(graph))
        others = [leaf for index, leaf in enumerate(graph.leaves) if index not in own]
        trace = functools.partial(loss_trace, member, batch, self._placement, held_out=self._held_out())
        return self._remembered("loss", graph, others, trace)

    def loss_to_save(self) -> Computation | None:
        """The same, or None if the loss raises. That must not cost the checkpoint."""
        with contextlib.suppress(Exception):
            return self.loss()
        return None

    def _batch(self) -> Chunk | None:
        source = self._schedule.train
        if source.is_indexed and self._example is None:
            with source.generators.unmoved(self._journal.first_positions):
                self._example = source.example()
        return self._example or self._journal.first_batch

    def _held_out(self) -> Chunk | None:
        """A batch for a loss that only validates."""
        source = self._schedule.validation
        if source is not None and self._first.own_step is not None and self._held_out_example is None:
            with source.generators.unmoved(self._journal.first_positions):
                self._held_out_example = source.example() if source.is_indexed else source.peek()
        return self._held_out_example

    def update(self, optimizer: Optimizer) -> Computation:
        """The optimizer's Optax transformation."""
        state = state_in(optimizer)
        shapes = {path: shape for path, (shape, _) in zip(state.paths, state.signature.shapes, strict=True)}
        if is_uniform(state.tx):
            shapes = {"weight": (2, 2)}
        with Graph.LOCK:
            graph = Graph(state.tx)
        name = id(state.tx), *shapes.items()
        return self._remembered(name, graph, graph.leaves, lambda: _update_trace(state.tx, shapes))

    def _remembered(
        self, name: Hashable, graph: Graph, constants: Sequence[object], trace: Callable[[], Computation]
    ) -> Computation:
        key = graph.key(), graph.fingerprints()
        if name in self._traced:
            known_key, known_constants, computation = self._traced[name]
            if known_key == key and all(map(operator.is_, known_constants, constants)):
                return computation
        computation = trace()
        self._traced[name] = key, list(constants), computation
        return computation


def _reach_of(member: Member) -> Graph:
    """First the state that a trace takes as inputs, and then the user's code."""
    state = member.model if member.own_step is None else member.pair
    return Graph((state, member.loss_fn, member.own_step))


def loss_trace(
    member: Member,
    chunk: Chunk,
    placement: Placement,
    prepare: Callable[[], None] = lambda: None,
    held_out: Chunk | None = None,
) -> Computation:
    """What training gets from a member's loss, after `prepare`. Of an own step, all its changes count."""

    def run(seed: jax.Array, count: jax.Array, arrays: list[jax.Array], others: list[jax.Array]) -> object:
        prepare()
        batch = chunk.batch_with(arrays)
        if member.own_step is None:
            return trained_part(member.model, member.loss_fn, seed, count, batch)
        train_step(*member.pair, member.loss_fn, seed, count, batch, member.own_step)
        if held_out is None:
            return None
        return validation_step(*member.pair, member.loss_fn, seed, count, held_out.batch_with(others))["loss"]

    arguments = member.seed, np.int32(0), chunk.types(), held_out.types() if held_out else []
    with Graph.LOCK, _unstacked(member.optimizers if member.own_step else ()):
        graph = _reach_of(member)
        return Computation.of(placement.traced(lambda: trace_of(graph, run, arguments)))


@contextlib.contextmanager
def _unstacked(optimizers: Sequence[Optimizer]) -> Iterator[None]:
    """Gives the optimizers the types of their pieces for a while, so that no trace shows packing."""
    states = list(map(state_in, optimizers))
    with uninterrupted():
        try:
            for optimizer, state in zip(optimizers, states, strict=True):
                adopt(optimizer, state.with_pieces(state.store.types()))
            yield
        finally:
            for optimizer, state in zip(optimizers, states, strict=True):
                adopt(optimizer, state)


def _update_trace(tx: optax.GradientTransformation, shapes: trials.Shapes) -> Computation:
    def update(gradients: trials.ArraysByPath, weights: trials.ArraysByPath) -> object:
        # A trace does not work out constants, so the state's first values stand for those of any step.
        return tx.update(gradients, tx.init(weights), weights, **trials.extras(tx, gradients))

    types = {path: jax.ShapeDtypeStruct(shape, jnp.result_type(float)) for path, shape in shapes.items()}
    return Computation.of(jax.make_jaxpr(update)(types, types))
