"""`fit` and `fit_ensemble`."""

import warnings
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np
from flax import nnx

from layerseq import paths
from layerseq.autodiff.structure import Parameters
from layerseq.checkpoint.api import FilePath
from layerseq.errors import BadTypeError, BadValueError, require_choice
from layerseq.optim.optimizer import Optimizer
from layerseq.rolling.runs import Pack, require_pack
from layerseq.training.history import History
from layerseq.training.loop import Schedule, run
from layerseq.training.members import Member
from layerseq.training.meshes import AcrossMembers, OnMesh, Placement
from layerseq.training.team import Team

Callback = Callable[[int, Any, History], Any]


def fit(
    model: nnx.Module,
    loss_fn: Callable[..., Any],
    data: Any,
    optimizer: Any,
    *,
    epochs: int = 1,
    batch_size: int | None = None,
    shuffle: bool = True,
    seed: int = 0,
    validation: Any = None,
    callbacks: Iterable[Callback] = (),
    checkpoint: FilePath | None = None,
    mesh: jax.sharding.Mesh | None = None,
    shard: str = "data",
    progress: bool | None = None,
    pack: Pack = "auto",
) -> History:
    """Trains `model` in place, and returns a dict of the loss and each metric per step.

    >>> model, x = ls.mlp([1, 8, 1], rngs=nnx.Rngs(0)), jnp.linspace(-1, 1, 20)[:, None]
    >>> def loss_fn(model, x, y):
    ...     return ((model(x) - y) ** 2).mean()
    >>> history = ls.fit(model, loss_fn, (x, 2 * x), optax.adam(0.05), epochs=10, batch_size=8)
    >>> history["loss"].shape
    (30,)

    - `loss_fn(model, *batch)` returns a scalar, or a scalar and a dict of metrics.
    - `data` and `validation` are tuples of arrays, cut by `batch_size`, or other iterables of batch tuples.
    - `optimizer` is an `ls.Optimizer` or a bare Optax transformation.
    - `callback(epoch, model, history)` runs after each epoch, counted from 0. Returning True stops.
    - `checkpoint` is a file to save to after each epoch, and to resume from if it exists.
    - `mesh` splits each batch over devices; `shard="fsdp"` splits parameters and optimizer state too.

    A step that is not finite is not applied, and raises `DivergenceError`. After any exception, the model
    and the optimizer hold the last completed step.
    """
    schedule = Schedule(data, epochs, batch_size, shuffle, seed, validation, callbacks, checkpoint, progress)
    placement = _placement(mesh, shard)
    member = _member(model, loss_fn, optimizer, pack)
    run(schedule, [Team([member], placement, False)], False, placement.is_shared)
    if member.error:
        raise member.error
    return member.log.history()


def fit_ensemble(
    models: Iterable[nnx.Module],
    loss_fn: Callable[..., Any],
    data: Any,
    optimizers: Any,
    *,
    method: str = "vectorized",
    epochs: int = 1,
    batch_size: int | None = None,
    shuffle: bool = True,
    seed: int = 0,
    validation: Any = None,
    callbacks: Iterable[Callback] = (),
    checkpoint: FilePath | None = None,
    mesh: jax.sharding.Mesh | None = None,
    shard: str = "data",
    progress: bool | None = None,
    pack: Pack = "auto",
) -> list[History]:
    """Trains each model as `fit` would alone, all on the same batches, and returns their histories.

    >>> models = [ls.mlp([1, 8, 1], rngs=nnx.Rngs(seed)) for seed in range(3)]
    >>> histories = ls.fit_ensemble(models, lambda m, x: m(x).var(), (jnp.ones((4, 1)),), optax.sgd(0.1))
    >>> len(histories)
    3

    `optimizers` has one entry per model, or is one Optax transformation for all. `method` is "vectorized"
    (one vmapped program), "parallel" (that program, split over the devices of `mesh` or over all) or
    "sequential" (one member after another at each batch, which also suits unlike members).

    Callbacks are called for each member, and stop only that one. A member that diverges stops too: there
    is a warning, and its history's `error` holds the `DivergenceError`.
    """
    require_choice("method", method, "sequential", "vectorized", "parallel")
    schedule = Schedule(data, epochs, batch_size, shuffle, seed, validation, callbacks, checkpoint, progress)
    placement = _placement(mesh, shard)
    if method != "sequential" and (shard == "fsdp" or (method == "vectorized" and mesh is not None)):
        raise BadValueError(
            f'method="{method}" does not shard a member over a mesh. Use method="sequential" for that, '
            'or method="parallel" with shard="data" to spread the members over it.'
        )
    members = _members(models, loss_fn, optimizers, pack)
    if method == "sequential":
        teams = [Team([member], placement, False) for member in members]
    else:
        placement = AcrossMembers(mesh) if method == "parallel" else placement
        teams = [Team(members, placement, True)]
    run(schedule, teams, True, placement.is_shared)

    histories = [member.log.history() for member in members]
    for number, (member, history) in enumerate(zip(members, histories, strict=True)):
        history.error = member.error
        if member.error:
            warnings.warn(f"member {number} stopped: {member.error}", RuntimeWarning, stacklevel=2)
    return histories


def _placement(mesh: Any, shard: str) -> Placement:
    require_choice("shard", shard, "data", "fsdp")
    if mesh is None and shard == "fsdp":
        raise BadValueError(
            'shard="fsdp" needs a mesh, such as jax.make_mesh((jax.device_count(),), ("data",)).'
        )
    return Placement() if mesh is None else OnMesh(mesh, shard)


def _member(model: Any, loss_fn: Any, optimizer: Any, pack: Pack) -> Member:
    require_pack(pack)
    if not callable(loss_fn):
        raise BadTypeError(f"loss_fn must be a function of (model, *batch), got {type(loss_fn).__name__}.")
    if isinstance(optimizer, nnx.Optimizer):
        raise BadTypeError("fit takes an ls.Optimizer or an Optax transformation, not an nnx.Optimizer.")
    if not isinstance(optimizer, Optimizer):
        optimizer = Optimizer(model, optimizer)
    own = optimizer.meet(model, Parameters(model, optimizer.wrt))
    if own.variables and all(own.frozen()):
        warnings.warn("every parameter that the optimizer has is frozen, so nothing trains.", stacklevel=3)
    return Member(model, optimizer, loss_fn, np.zeros(2, np.uint32), pack)


def _members(models: Any, loss_fn: Any, optimizers: Any, pack: Pack) -> list[Member]:
    if isinstance(models, paths.Container) or not isinstance(models, Iterable):
        raise BadTypeError(f"models must be a list of models, got one {type(models).__name__}.")
    models = list(models)
    if not models:
        raise BadValueError("models is empty.")
    optimizers = [optimizers] * len(models) if hasattr(optimizers, "update") else list(optimizers)
    if len(optimizers) != len(models):
        raise BadValueError(f"there are {len(models)} models, but {len(optimizers)} optimizers.")
    owners: dict[int, int] = {}
    for number, pair in enumerate(zip(models, optimizers, strict=True)):
        for parts, node in paths.walk(pair):
            if isinstance(node, nnx.Variable | Optimizer) and owners.setdefault(id(node), number) != number:
                what = f"'{paths.join(parts[1:])}'" if parts[0] == 0 else "an optimizer"
                raise BadValueError(
                    f"members {owners[id(node)]} and {number} share {what}. Each needs its own."
                )
    return [
        _member(model, loss_fn, optimizer, pack) for model, optimizer in zip(models, optimizers, strict=True)
    ]
