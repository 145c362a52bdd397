"""`evaluate` and `predict` run a model over data with `fit`'s batching and compiled loop."""

import functools
import inspect
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx

from layerseq import paths
from layerseq.arrays import describe
from layerseq.autodiff.structure import require_module
from layerseq.compiler import Chunk, Loop, Placement
from layerseq.errors import BadValueError, UsageError, require_count
from layerseq.paths import Keywords
from layerseq.training.data import datasets
from layerseq.training.data.chunks import Data, Source
from layerseq.training.data.columns import Columns
from layerseq.training.data.conversion import labels_of
from layerseq.training.data.examples import Examples
from layerseq.training.data.sources import is_one_array, source_of
from layerseq.training.run.diagnosis import require_indices_in_range
from layerseq.training.run.progress import Progress
from layerseq.training.step.member import Member, seed_of
from layerseq.training.step.metrics import BatchWeights, Means
from layerseq.training.step.steps import Loss, StepFunction, prediction_step, validation_step, wanted_keywords
from layerseq.upstream.traces import is_tracing

_BATCH_SIZE = 256


def evaluate(
    model: nnx.Module,
    loss_fn: Loss,
    data: Data,
    *,
    batch_size: int | None = None,
    seed: int = 0,
    step: int | None = None,
    mesh: jax.sharding.Mesh | None = None,
    progress: bool | None = None,
) -> dict[str, Any]:
    """The mean loss and metrics of a model in eval mode. The model is left as it was.

    >>> model, x = ls.Sequential(nnx.Dropout(0.5, rngs=nnx.Rngs(0))), jnp.ones((1000, 1))
    >>> ls.evaluate(model, lambda model, x: model(x).mean(), (x,))
    {'loss': 1.0}

    Args:
        model: Any NNX module. State that a call changes goes on from batch to batch, in a copy.
        loss_fn: As for `fit`.
        data: A tuple or dict of arrays, a Hugging Face Dataset, or an iterable of batches.
        batch_size: How many examples of the arrays to take at a time; 256 by default.
        seed: Decides each batch's `key`, as in `fit`'s validation.
        step: The `step` for a loss that takes one, such as the number of steps that the model has trained.
        mesh: Splits each batch over these devices.
        progress: Whether to show a bar. By default, long work shows one on a terminal and in a notebook.

    Returns:
        "loss" and each metric, as a float or a NumPy array. Each batch counts by its number of examples.

    Raises:
        BadValueError: If the data is empty, it is unclear how many examples a batch has, an index such as a
            label is out of range, or the loss needs a `step`.
    """
    member = Member(model, None, loss_fn, seed_of(require_count("seed", seed, 0), 0))
    if step is not None:
        member.earlier_steps = require_count("step", step, 0)
    elif "step" in wanted_keywords(loss_fn):
        raise BadValueError(
            "the loss takes `step`, and a model does not know how far it has been trained. Pass step= to "
            'evaluate, such as step=len(history["loss"]).'
        )
    source = _source(model, data, batch_size)
    means, weights = Means(), BatchWeights("data")
    for chunk, metrics in _results(validation_step, member, source, source.whole(), mesh, progress):
        means.add(metrics, chunk, weights.of(chunk.lengths))
    if means.first_nan and jax.process_count() == 1:
        require_indices_in_range("data", member, *means.first_nan)
    return {name: mean if np.ndim(mean) else mean.item() for name, mean in means.result().items()}


def predict(
    model: nnx.Module,
    data: Any,
    *,
    batch_size: int | None = None,
    seed: int | None = None,
    progress: bool | None = None,
    **kwargs: Any,
) -> Any:
    """The outputs of a model in eval mode, for every example in order. The model is left as it was.

    >>> ls.predict(ls.mlp([2, 8, 3], dropout=0.5, rngs=nnx.Rngs(0)), jnp.ones((1000, 2))).shape
    (1000, 3)

    Args:
        model: A callable NNX module. State that a call changes goes on from batch to batch, in a copy.
        data: One array, a dict of arrays, or a tuple with one for each positional argument. A Hugging
            Face Dataset counts as a dict. Or a loader or a generator, whose batches each have such a form. A
            frame's columns are matched to those that `fit` last saw.
        batch_size: How many examples to take at a time; 256 by default.
        seed: Decides what random layers draw if they are on, as with `deterministic=False`. By default they
            draw anew at each call. If the model's `__call__`, or that of a layer in its containers, has a
            parameter called `seed`, it gets this value too, unless that is None.
        progress: Whether to show a bar. By default, long work shows one on a terminal and in a notebook.
        **kwargs: Keywords for every call. They are not cut into batches.

    Returns:
        A NumPy array, or a pytree of them if the model gives one.

    Raises:
        BadValueError: If the data is empty, or an output does not have one row for each example.
    """
    if seed is None:
        draws = np.random.SeedSequence().generate_state(2)
    else:
        draws = seed_of(require_count("seed", seed, 0), 0)
        if _takes_seed(model):
            kwargs["seed"] = seed
    data = datasets.arrays_of(data, "data")
    if not (isinstance(data, tuple | Mapping | datasets.Transformed) or _has_batches(data)):
        data = (data,)
    source = _source(model, data, batch_size, predicts=True)
    if isinstance(source, Examples):
        source.end_epochs_with("fill")
    member = Member(model, None, functools.partial(_call, kwargs), seed_of(0, 0))
    outputs = _Outputs(source.size)
    chunks = map(outputs.filled, source.whole())
    for chunk, results in _results(prediction_step, member, source, chunks, None, progress, draws):
        outputs.add(chunk, results)
    return outputs.joined()


def _has_batches(data: object) -> bool:
    """A list of numbers or of arrays is one array. One of dicts, frames or tuples of arrays has batches."""
    if is_one_array(data) or not isinstance(data, Iterable):
        return False
    if not isinstance(data, Sequence):
        return True
    first = data[0] if len(data) else None
    if isinstance(first, tuple):
        return any(map(is_one_array, first))
    return isinstance(first, Mapping) or labels_of(first) is not None


class _Outputs:
    """Joins the outputs for `size` examples, or for as many as come, without those that only fill a batch."""

    def __init__(self, size: int | None):
        self._size = size
        self._arrays: list[np.ndarray] = []
        self._structure: Any = None
        self._done = 0
        self._read = 0  # the examples in the chunks so far
        self._first: Chunk | None = None

    def filled(self, chunk: Chunk) -> Chunk:
        """A loader's short batch, topped up to the size of its first, so that one program serves for both."""
        if len(set(chunk.lengths)) != 1:
            raise BadValueError(
                f"a batch of data has arrays of the lengths {list(chunk.lengths)}; each needs one row per "
                "example. Pass what all examples share as a keyword."
            )
        first = self._first = self._first or chunk
        length, full = chunk.lengths[0], first.lengths[0]
        self._read += chunk.steps * length
        if length >= full or chunk.spec != first.spec or any(leaf.ndim < 2 for leaf in chunk.leaves):
            return chunk
        rows = np.arange(full) % length
        return chunk._replace(leaves=[leaf[:, rows] for leaf in chunk.leaves], lengths=first.lengths)

    def add(self, chunk: Chunk, results: Any) -> None:
        """Appends the results for some of a chunk's batches."""
        leaves, self._structure = jax.tree.flatten(results)
        if not self._arrays:
            self._arrays = [np.empty((self._size or 0, *leaf.shape[2:]), leaf.dtype) for leaf in leaves]
        start, length = self._done, chunk.lengths[0]
        for array, leaf in zip(self._arrays, leaves, strict=True):
            if leaf.shape[1:] != (length, *array.shape[1:]):
                raise BadValueError(
                    f"predict joins outputs along their first axis, but a batch of {length} examples gave "
                    f"{describe(leaf[0])}."
                )
            self._done = min(start + len(leaf) * length, self._size or self._read)
            if len(array) < self._done:  # It grows in place, where a concatenation would hold it all twice.
                array.resize((self._done, *array.shape[1:]), refcheck=False)
            rows = leaf.reshape(len(leaf) * length, *leaf.shape[2:])
            array[start : self._done] = rows[: self._done - start]

    def joined(self) -> Any:
        """The outputs so far."""
        return jax.tree.unflatten(self._structure, self._arrays)


def _takes_seed(layer: Any) -> bool:
    if isinstance(layer, paths.Container) and any(map(_takes_seed, paths.layers_of(layer))):
        return True
    try:
        return "seed" in inspect.signature(layer).parameters
    except (TypeError, ValueError):  # It is not callable, or is a builtin without a signature.
        return False


def _call(kwargs: Keywords, model: Any, *inputs: Any) -> Any:
    try:
        return model(*inputs, **kwargs)
    except (TypeError, ValueError) as error:
        error.add_note(
            f"predict has called the model with the arguments {describe(inputs)} and the keywords "
            f"{sorted(kwargs)}. A batch holds just those arguments, without any targets, as in "
            "(x for x, y in loader). The model's keywords are those that you give predict."
        )
        raise


def _source(model: nnx.Module, data: Data, batch_size: int | None, predicts: bool = False) -> Source:
    if is_tracing():
        raise UsageError(
            "evaluate and predict cannot run inside jit or another transform. Call the model there."
        )
    size = _BATCH_SIZE if batch_size is None else require_count("batch_size", batch_size)
    source = source_of("data", data, size, Columns([model]), stream=True, takes_bare_arrays=predicts)
    if batch_size is not None and not isinstance(source, Examples):
        raise BadValueError("batch_size cuts arrays, but data has ready batches. Drop batch_size.")
    return source


def _results(
    step: StepFunction,
    member: Member,
    source: Source,
    chunks: Iterable[Chunk],
    mesh: jax.sharding.Mesh | None,
    shows_progress: bool | None,
    draws: np.ndarray | None = None,
) -> Iterator[tuple[Chunk, Any]]:
    require_module(member.model)
    loop = Loop([member], Placement.of(mesh, "data"), trains=False)
    progress = Progress(shows_progress, source.steps, 0, only_if_long=True)
    run = loop.evaluator(step, step is validation_step, draws, progress.show_compiling)
    try:
        loop.compile_ahead([], [(step, chunk) for chunk in source.distinct_chunks(math.inf)])
        for chunk in chunks:
            for (results,) in run(chunk):
                yield chunk, results
            progress.advance(chunk.steps)
    finally:
        progress.close()
