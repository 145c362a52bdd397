"""`Optimizer`: any Optax transformation, with state that follows the model's layers."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypeVar

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax.typing import ArrayLike

from layerseq.arrays import require_not_held
from layerseq.autodiff.closures import require_paths
from layerseq.autodiff.parameters import share_of
from layerseq.autodiff.structure import Filter, Parameters
from layerseq.autodiff.tangent import Tangent
from layerseq.compiler import Graph
from layerseq.errors import StructureError, UsageError
from layerseq.optim import (
    clock,
    copies,
    editing,
    fields,
    following,
    initial,
    migration,
    omissions,
    preparation,
    young,
)
from layerseq.optim.apply import apply
from layerseq.optim.averages import averages, has_average
from layerseq.optim.editing import WhereParameters
from layerseq.optim.fields import Link, OptimizerFields
from layerseq.optim.hyperparams import Hyperparams
from layerseq.optim.settings import Counters, Edited, Options, Signature
from layerseq.readonly import ReadOnly
from layerseq.upstream.flax import InitSignature
from layerseq.upstream.traces import is_tracing

Model = TypeVar("Model", bound=nnx.Module)


class Optimizer(OptimizerFields, nnx.Pytree):
    """Applies an Optax transformation to a model or a part of one, and keeps its state per parameter.

    >>> model = ls.mlp([2, 4, 1], rngs=nnx.Rngs(0))
    >>> optimizer = ls.Optimizer(model, optax.adamw(1e-2))
    >>> optimizer.update(model, ls.grad(lambda model: model(jnp.ones(2)).sum())(model))

    State follows each layer object through edits of the model, and a new layer starts fresh. A frozen
    parameter is always skipped, and takes no memory until it first trains.

    Args:
        model: The module to train: a whole model, a submodule or a slice. Given a larger model later, the
            optimizer trains only this part of it. Only `sync` gives it another module.
        tx: The transformation. It sees the flat dict that `ls.parameters(model, wrt)` gives.
        wrt: An NNX filter for the Variables to train.
        unused: With "skip", a parameter that the loss did not use stays exactly as it is, and so do its
            moments and its step count. With "zero", it gets a zero gradient.
        accumulate: Applies the mean of every so many tangents.
        ema: The decay of a moving average of the weights, which `averaged` gives.
        master: Keeps float32 copies of 16-bit weights, without which small updates are rounded away.
        counters: For each step counter in the state of a transformation of your own, by name, whether it
            counts for each "parameter" or is "global".

    Raises:
        BadTypeError: If `tx` is no Optax transformation, or `model` no NNX module.
        BadValueError: If an option is out of range.
        StructureError: If a function in the model refers to a layer that has no path, and is not frozen.
    """

    __slots__ = ()  # Flax would find those of the base, and refuse them.
    __signature__ = InitSignature()

    def __init__(
        self,
        model: nnx.Module,
        tx: optax.GradientTransformation,
        wrt: Filter = nnx.Param,
        unused: Literal["skip", "zero"] = "skip",
        accumulate: int = 1,
        *,
        ema: float | None = None,
        master: bool = True,
        counters: Counters | None = None,
    ):
        fields.configure(self, tx, wrt, Options.checked(unused, accumulate, ema, master, counters))
        found = Parameters(model, wrt)
        require_paths(model, wrt, "never train")
        self._wide = initial.needs_float32(self.tx, self._options, found.structure.paths, found.values())
        skeleton, pieces = migration.fresh_state(self, found)
        fields.replace_state(self, Signature.of(found), skeleton, pieces, Edited())
        self._skeleton.require_declared(dict(self._options.counters))
        fields.set_link(self, Link(model, tuple(found.variables)))

    @property
    def unused(self) -> str:
        """What happens to a parameter that the loss did not use: "skip" or "zero"."""
        return self._options.unused

    @unused.setter
    def unused(self, value: str) -> None:
        self._options = self._options.with_unused(value)

    @property
    def accumulate(self) -> int:
        """How many tangents make one update."""
        return self._options.accumulate

    @property
    def hyperparams(self) -> Hyperparams:
        """The values that `optax.inject_hyperparams` holds, to read and to set. Setting compiles nothing."""
        return Hyperparams(self)

    def state_of(self, path: str) -> Mapping[str, jax.Array]:
        """One parameter's state, read-only, by its place in the Optax state, as of the last update or sync.

        >>> optimizer = ls.Optimizer(nnx.Linear(2, 1, rngs=nnx.Rngs(0)), optax.adam(1e-2))
        >>> list(optimizer.state_of("kernel"))
        ['0/count', '0/mu', '0/nu']

        Args:
            path: The parameter's path in the optimizer's own module.

        Raises:
            StructureError: If the optimizer has no such parameter.
        """
        index = self._signature.structure.index
        if path not in index:
            raise StructureError(f"the optimizer has no parameter '{path}'.")
        require_not_held(self._store.arrays())
        state = self._store.pieces_of(path)
        state.pop(young.SLOT, None)
        shape, _ = self._signature.shapes[index[path]]
        deferred = [slot for slot, piece in state.items() if initial.is_deferred(jnp.shape(piece), shape)]
        if deferred:  # A frozen parameter shows the state that it will start with.
            first = migration.fresh_state_of(self, path)
            state.update({slot: first[slot] for slot in deferred})
        link = fields.link_of(self)
        value = link.variables[index[path]].get_raw_value() if link else None
        if copies.AVERAGE in state and value is not None and jnp.shape(value) == shape:
            state[copies.AVERAGE] = copies.started(state[copies.AVERAGE], value)
        return ReadOnly(state, "Change it with optimizer.set_state(path, {name: array}).")

    def set_state(self, path: str, state: Mapping[str, ArrayLike]) -> None:
        """Replaces some of one parameter's state.

        >>> optimizer = ls.Optimizer(nnx.Linear(2, 1, rngs=nnx.Rngs(0)), optax.adam(1e-2))
        >>> optimizer.set_state("bias", {"0/mu": [0.5]})
        >>> optimizer.state_of("bias")["0/mu"].tolist()
        [0.5]

        After you have resized a parameter by hand, give it all the state that has its shape.

        Args:
            path: The parameter's present path in the optimizer's own module.
            state: Arrays under the names that `state_of` shows.

        Raises:
            BadKeyError: If there is no such parameter or name.
            BadValueError: If a shape does not fit.
        """
        with fields.all_or_nothing(self):
            editing.set_state(self, path, state)

    def reset(self, where: WhereParameters) -> None:
        """Gives some parameters fresh state and a count of zero.

        Their average starts again too. Their scales, and any schedule, go on.

        Args:
            where: As for `scale`.

        Raises:
            BadValueError: If the transformation ties all parameters together, and these are not all.
        """
        with fields.all_or_nothing(self):
            editing.reset(self, where)

    def scale(self, where: WhereParameters, factor: float, warmup: int = 0) -> None:
        """Multiplies the updates of some parameters, as a multiple of their learning rate would.

        >>> model = nnx.Linear(1, 1, rngs=nnx.Rngs(0))
        >>> optimizer = ls.Optimizer(model, optax.sgd(1.0))
        >>> optimizer.scale("bias", 0.25)
        >>> optimizer.update(model, {"bias": jnp.ones(1), "kernel": jnp.ones((1, 1))})
        >>> model.bias[...].tolist()
        [-0.25]

        A scale replaces the parameter's earlier one, follows it through edits, and is saved. Only an
        optimizer's first scale makes its step compile again.

        Args:
            where: A module, a Variable, a class of layers, a path or a glob, or a list of these.
            factor: The multiple.
            warmup: The multiple rises from 0 to `factor` over so many of each parameter's own updates.

        Raises:
            BadKeyError: If `where` holds none of the optimizer's parameters.
        """
        with fields.all_or_nothing(self):
            editing.scale(self, where, factor, warmup)

    def averaged(self, model: Model) -> Model:
        """A copy of the model with the moving average of the weights, and its own present statistics.

        >>> model = nnx.Linear(1, 1, rngs=nnx.Rngs(0))
        >>> optimizer = ls.Optimizer(model, optax.sgd(1.0), ema=0.75)
        >>> optimizer.update(model, {"bias": jnp.ones(1), "kernel": jnp.ones((1, 1))})
        >>> model.bias[...].tolist(), optimizer.averaged(model).bias[...].tolist()
        ([-1.0], [-0.25])

        Without `ema`, a schedule-free optimizer gives the point at which Optax evaluates it.

        Args:
            model: The model that is trained. Weights that the optimizer has not seen are copied as they are.

        Raises:
            UsageError: If the optimizer was built without `ema`, and is not schedule-free.
        """
        if not has_average(self):
            raise UsageError("this optimizer keeps no average. Build it with ema=, such as ema=0.999.")
        graph = Graph(model)
        leaves = graph.leaves_with(averages(self, model))
        require_not_held(leaves)
        return graph.copy(leaves)

    def sync(self, model: nnx.Module) -> None:
        """Follows edits of the model, and serves all of it.

        A function under `jax.jit` or `nnx.jit` needs this first.

        Args:
            model: The optimizer's module after an edit, a new one that holds some of its layers, or a copy,
                which then gets the state by path.

        Raises:
            StructureError: If the model is unrelated, and has other parameters.
            UsageError: Inside a transform.
        """
        if is_tracing():
            raise UsageError("sync cannot run inside a transform, where layers are copies. Call it before.")
        following.sync(self, model)

    def update(self, model: nnx.Module, tangent: Mapping[str, Any], **extra: Any) -> None:
        """Takes one step, in place.

        Args:
            model: The optimizer's module, or a larger model that holds it.
            tangent: The gradient by `model`: a `Tangent`, or `nnx.grad`'s result or a dict by path, in which
                all counts as used. The optimizer takes its share.
            **extra: Further arguments for the transformation, such as `value`.

        Raises:
            StructureError: If the tangent does not fit the model, or the model the optimizer.
            BadValueError: If the transformation cannot skip an unused parameter, or follow an edit.
            UsageError: If the loss called a model that it closes over, and not its argument.
        """
        with fields.all_or_nothing(self):
            whole = Parameters(model, self.wrt)
            own = following.parameters_to_train(self, model, whole)
            gradients, used = share_of(tangent, model, whole, own)
            omissions.require_something_trains(model, tangent, own, self.wrt)
            for name, value in extra.items():
                if isinstance(value, Tangent):
                    arrays, _ = share_of(value, model, whole, own)
                    extra[name] = dict(zip(own.structure.paths, arrays, strict=True))
            apply(self, own, gradients, used, extra)
            clock.tick(self)

    def _following_edits(self, roots: Sequence[object]) -> Callable[[], None] | None:
        return preparation.following_edits(self, roots)

    def _before_flattening(self) -> None:
        following.follow_unseen_edits(self)

    def _stacking(self, packs: Sequence[Sequence[nnx.Variable[jax.Array]]]) -> Callable[[], None] | None:
        return preparation.stacking(self, packs)

    def _stacked_variables(self) -> Sequence[nnx.Variable[jax.Array]]:
        return self._store.stacked_variables()

    def __repr__(self) -> str:
        count = len(self._signature.shapes)
        return f"Optimizer({count} parameters, unused={self.unused!r}, accumulate={self.accumulate})"

    __str__ = __repr__
