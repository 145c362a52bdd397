"""`fit` and `fit_ensemble` check their arguments, and hand the work to one `TrainingRun`."""

import warnings
from collections.abc import Iterable, Sequence
from typing import Any, Literal, TypeAlias, cast

import jax
import numpy as np
import optax
from flax import nnx

from layerseq import paths
from layerseq.checkpoint.save_load import FilePath
from layerseq.compiler import Loop, Placement
from layerseq.errors import BadTypeError, BadValueError, require_choice
from layerseq.optim.optimizer import Optimizer, state_in
from layerseq.packing import Pack, require_pack
from layerseq.training.data.chunks import Data
from layerseq.training.run.history import History
from layerseq.training.run.position import go_on_from_last_fit
from layerseq.training.run.run import TrainingRun
from layerseq.training.run.schedule import Callback, Schedule
from layerseq.training.step.member import Member, seed_of
from layerseq.training.step.stats import WatchFunction
from layerseq.training.step.steps import Loss, OwnStep

GivenOptimizer: TypeAlias = Optimizer | optax.GradientTransformation
GivenOptimizers: TypeAlias = GivenOptimizer | Sequence[GivenOptimizer]


def fit(
    model: nnx.Module,
    loss_fn: Loss | None,
    data: Data,
    optimizer: GivenOptimizers,
    *,
    train_step: OwnStep | None = None,
    epochs: int | None = None,
    steps: int | None = None,
    every: int | None = None,
    batch_size: int | None = None,
    last_batch: Literal["fill", "short", "drop"] | None = None,
    shuffle: bool = True,
    seed: int = 0,
    validation: Data | None = None,
    callbacks: Iterable[Callback] = (),
    watch: WatchFunction | None = None,
    checkpoint: FilePath | None = None,
    resume: Literal["same", "anyway", "never"] = "same",
    allow_eval: bool = False,
    nonfinite: Literal["raise", "skip"] = "raise",
    prefetch: int = 0,
    mesh: jax.sharding.Mesh | None = None,
    shard: Literal["data", "fsdp"] = "data",
    pack: Pack = "auto",
    progress: bool | None = None,
) -> History:
    """Trains a model in place.

    >>> model, x = ls.mlp([1, 8, 1], rngs=nnx.Rngs(0)), jnp.linspace(-1, 1, 20)[:, None]
    >>> def loss_fn(model, x, y):
    ...     return ((model(x) - y) ** 2).mean()
    >>> history = ls.fit(model, loss_fn, (x, 2 * x), optax.adam(0.05), epochs=10, batch_size=8)
    >>> history["loss"].shape
    (30,)

    A further call with the same optimizer goes on where this one ends, in the data too, so several short
    calls equal one long one. After any exception, the model and the optimizer hold the last completed step,
    and the exception's `history` has the steps so far.

    Args:
        model: Any NNX module.
        loss_fn: A function of `(model, *batch)` that returns a scalar or an `ls.Mean`, alone or with a dict
            of metrics. It may have keyword-only parameters without defaults: `key` gets a new random key,
            `step` the count of steps, and `train` is False in validation. With a `train_step` it only
            validates, and may be None.
        data: A tuple or a dict of arrays, or any other iterable of batches.
        optimizer: An `ls.Optimizer`, or an Optax transformation for a fresh one. That goes on in the data
            from the model's last `fit`. With a `train_step`, it may be a tuple of optimizers.
        train_step: A function of `(model, optimizer, *batch)`, as you would write for `ls.jit`, in place of
            one step down the gradient of `loss_fn`. It returns what a loss does, and may take `key` and
            `step`, which counts its calls. All that it trains or changes belongs in the model.
        epochs: How many passes over the data; 1 by default.
        steps: How many batches in all, in place of `epochs`. The data repeats as needed, and may be endless.
        every: Validates, calls back and saves after each so many steps and at the end, in place of each
            epoch.
        batch_size: Cuts arrays into batches; by default they are one.
        last_batch: What becomes of the examples that are left over in an epoch. "fill" tops them up with the
            epoch's first, so that all batches have one shape; it is the default if they are shuffled. "short"
            trains on them as they are, and "drop" leaves them out. A resumed run keeps its own rule.
        shuffle: Whether arrays are taken in a new order each epoch.
        seed: Decides that order, and the `key`.
        validation: Data to compute the loss on, in eval mode, and with the averaged weights if there are any.
        callbacks: Functions of `(epoch, model, history)`, with the epoch from 0, or with `every` the number
            of steps done. They may edit the model, and call `history.log`. Returning True stops
            the run.
        watch: A function of `(model, tangent, update)` that gives a dict of metrics, as `ls.layer_stats`
            does. It runs in each compiled step, sees the model before the step, and changes nothing.
        checkpoint: A file to save to, and to resume from if it exists. The run's length is then its total.
        resume: With "same", the file of a run with other data, loss, optimizer or first weights is an error.
            "anyway" goes on from its state all the same, and "never" starts afresh. The optimizer that wrote
            the file may always go on with it.
        allow_eval: Trains a model that is wholly in eval mode as it is, in place of refusing it.
        nonfinite: Whether a step that is not finite raises, or is left out. 100 of those in a row raise.
        prefetch: How many batches of an iterable a thread reads ahead.
        mesh: Splits each batch over these devices.
        shard: With "fsdp", parameters and optimizer state are split too.
        pack: When to scan loops outside layerseq's containers: "auto" (where it pays), True or False.
        progress: Whether to show a bar. By default it shows on a terminal and in a notebook.

    Returns:
        The loss and each metric per step, and those of each validation.

    Raises:
        DivergenceError: If the loss or the new state of a step is not finite. That step is not applied.
        CheckpointError: If the checkpoint belongs to another run, or another run is using it.
        LayerseqError: For bad input, or a run that would train nothing, before the first step.
    """
    schedule = Schedule(
        models=[model],
        data=data,
        epochs=epochs,
        steps=steps,
        every=every,
        batch_size=batch_size,
        shuffle=shuffle,
        last_batch=last_batch,
        seed=seed,
        validation=validation,
        callbacks=callbacks,
        checkpoint=checkpoint,
        resume=resume,
        allow_eval=allow_eval,
        prefetch=prefetch,
        progress=progress,
        has_mesh=mesh is not None,
    )
    placement = Placement.of(mesh, shard)
    require_choice("nonfinite", nonfinite, "raise", "skip")
    _require_functions(loss_fn, train_step, watch, validates=validation is not None)
    member = _member(model, loss_fn, optimizer, seed_of(schedule.seed, 0), pack, watch, train_step)
    run = TrainingRun(
        schedule, [Loop([member], placement, trains=True)], nonfinite == "skip", is_ensemble=False
    )
    run.train()
    return run.logs[member].history()


def fit_ensemble(
    models: Iterable[nnx.Module],
    loss_fn: Loss | None,
    data: Data,
    optimizers: Iterable[GivenOptimizers] | optax.GradientTransformation,
    *,
    train_step: OwnStep | None = None,
    method: Literal["vectorized", "parallel", "sequential"] = "vectorized",
    epochs: int | None = None,
    steps: int | None = None,
    every: int | None = None,
    batch_size: int | None = None,
    last_batch: Literal["fill", "short", "drop"] | None = None,
    shuffle: bool = True,
    seed: int = 0,
    validation: Data | None = None,
    callbacks: Iterable[Callback] = (),
    watch: WatchFunction | None = None,
    checkpoint: FilePath | None = None,
    resume: Literal["same", "anyway", "never"] = "same",
    allow_eval: bool = False,
    nonfinite: Literal["raise", "skip"] = "raise",
    prefetch: int = 0,
    mesh: jax.sharding.Mesh | None = None,
    shard: Literal["data", "fsdp"] = "data",
    pack: Pack = "auto",
    progress: bool | None = None,
) -> list[History]:
    """Trains each model as `fit` would alone, all on the same batches. The other keywords are `fit`'s.

    >>> models = [ls.mlp([1, 8, 1], rngs=nnx.Rngs(seed)) for seed in range(3)]
    >>> histories = ls.fit_ensemble(models, lambda m, x: m(x).var(), (jnp.ones((4, 1)),), optax.sgd(0.1))
    >>> len(histories)
    3

    Each member gets a `key` of its own. Callbacks are called for each member, and stop only that one. A
    member that diverges stops too: there is a warning, and its history's `error` holds the `DivergenceError`.

    Args:
        models: The members.
        loss_fn: As for `fit`.
        data: As for `fit`.
        optimizers: One for each model, or one Optax transformation for all.
        method: "vectorized" is one vmapped program. "parallel" splits that over the devices of `mesh`, or
            over all. "sequential" takes one member after another at each batch, and also suits unlike
            members.

    Returns:
        Each member's history.

    Raises:
        StructureError: If members that are to be vectorized are not alike.
    """
    require_choice("method", method, "sequential", "vectorized", "parallel")
    is_spread = mesh is not None or method == "parallel"
    pairs = _pairs(models, optimizers)
    schedule = Schedule(
        models=[model for model, _ in pairs],
        data=data,
        epochs=epochs,
        steps=steps,
        every=every,
        batch_size=batch_size,
        shuffle=shuffle,
        last_batch=last_batch,
        seed=seed,
        validation=validation,
        callbacks=callbacks,
        checkpoint=checkpoint,
        resume=resume,
        allow_eval=allow_eval,
        prefetch=prefetch,
        progress=progress,
        has_mesh=is_spread,
    )
    placement = Placement.of(mesh, shard)
    if method != "sequential" and (shard == "fsdp" or (method == "vectorized" and mesh is not None)):
        raise BadValueError(
            f'method="{method}" does not shard a member over a mesh. Use method="sequential" for that, '
            'or method="parallel" with shard="data" to spread the members over it.'
        )
    require_choice("nonfinite", nonfinite, "raise", "skip")
    _require_functions(loss_fn, train_step, watch, validates=validation is not None)
    members = [
        _member(model, loss_fn, optimizer, seed_of(schedule.seed, number), pack, watch, train_step)
        for number, (model, optimizer) in enumerate(pairs)
    ]
    if method == "parallel":
        placement = Placement.across_members(mesh)
    if method == "sequential":
        loops = [Loop([member], placement, trains=True) for member in members]
    else:
        loops = [Loop(members, placement, trains=True, stacks=True)]
    run = TrainingRun(schedule, loops, nonfinite == "skip", is_ensemble=True)
    run.train()

    histories = []
    for number, log in enumerate(run.logs.values()):
        history = log.history()
        histories.append(history)
        if log.error:
            history.error = log.error
            warnings.warn(f"member {number} stopped: {log.error}", RuntimeWarning, stacklevel=2)
    return histories


def _require_functions(loss_fn: object, train_step: object, watch: object, validates: bool) -> None:
    wanted = [("loss_fn", loss_fn, "model, *batch")] if train_step is None or loss_fn is not None else []
    if train_step is not None:
        wanted.append(("train_step", train_step, "model, optimizer, *batch"))
    if watch is not None:
        wanted.append(("watch", watch, "model, tangent, update"))
    for name, function, arguments in wanted:
        if not callable(function):
            raise BadTypeError(f"{name} must be a function of ({arguments}), got {type(function).__name__}.")
    if validates and loss_fn is None:
        raise BadValueError("validation needs a loss_fn, since train_step would train on it. Pass one.")
    if train_step is not None and watch is not None:
        raise BadValueError(
            "watch needs the gradient, which only train_step has. Let that return the numbers as metrics."
        )


def _member(
    model: nnx.Module,
    loss_fn: Any,
    given: GivenOptimizers,
    seed: np.ndarray,
    pack: Pack,
    watch: WatchFunction | None,
    train_step: OwnStep | None,
) -> Member:
    require_pack(pack)
    are_several = type(given) in (tuple, list)  # An Optax transformation is a subclass of tuple.
    listed: list[Any] = list(cast(Sequence[Any], given)) if are_several else [given]
    if given is None or not listed:
        raise BadTypeError("fit needs an optimizer. For a train_step that uses none, pass optax.identity().")
    if are_several and train_step is None:
        raise BadValueError(
            f"fit got a {type(given).__name__} of {len(listed)} optimizers. Pass one, or several with a "
            "train_step that updates them. For a transformation for each part, use optax.multi_transform."
        )
    if any(isinstance(each, nnx.Optimizer) for each in listed):
        raise BadTypeError("fit takes an ls.Optimizer or an Optax transformation, not an nnx.Optimizer.")
    optimizers = tuple(each if isinstance(each, Optimizer) else Optimizer(model, each) for each in listed)
    if len(set(map(id, optimizers))) < len(optimizers):
        raise BadValueError("fit got the same optimizer twice. Pass each once.")
    member = Member(
        model, optimizers if are_several else optimizers[0], loss_fn, seed, pack, watch, train_step
    )
    if any(isinstance(each, Optimizer) for each in listed):
        member.follow_edits()
        for optimizer in optimizers:
            state_in(optimizer).catch_up()
    if not isinstance(listed[0], Optimizer):
        go_on_from_last_fit(member)
    return member


def _pairs(models: Any, optimizers: Any) -> list[tuple[Any, Any]]:
    if isinstance(models, paths.Container) or not isinstance(models, Iterable):
        raise BadTypeError(f"models must be a list of models, got one {type(models).__name__}.")
    models = list(models)
    if not models:
        raise BadValueError("models is empty.")
    if hasattr(optimizers, "update"):  # One transformation for all.
        optimizers = [optimizers] * len(models)
    optimizers = list(optimizers)
    if len(optimizers) != len(models):
        raise BadValueError(f"there are {len(models)} models, but {len(optimizers)} optimizers.")
    pairs = list(zip(models, optimizers, strict=True))
    _require_unshared(pairs)
    return pairs


def _require_unshared(pairs: Iterable[tuple[object, object]]) -> None:
    """Raises if two members have a Variable or an optimizer in common."""
    first_users: dict[int, int] = {}
    for number, pair in enumerate(pairs):
        for parts, node in paths.walk(pair):
            if not isinstance(node, nnx.Variable | Optimizer):
                continue
            first = first_users.setdefault(id(node), number)
            if first != number:
                what = f"'{paths.join(parts[1:])}'" if parts[0] == 0 else "an optimizer"
                raise BadValueError(f"members {first} and {number} share {what}. Each needs its own.")
