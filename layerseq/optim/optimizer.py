"""`Optimizer`: any Optax transformation, with state that follows the model's layers."""

import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import jax
import optax
from flax import nnx
from jax.typing import ArrayLike

from layerseq import paths
from layerseq.arrays import require_not_held
from layerseq.autodiff.closures import require_paths
from layerseq.autodiff.parameters import share_of
from layerseq.autodiff.structure import Filter, Parameters, is_frozen
from layerseq.autodiff.tangent import Tangent
from layerseq.compiler import Follower, Graph
from layerseq.containers.layer_list import is_built_after
from layerseq.errors import StructureError, UsageError
from layerseq.optim import editing, following, initial, migration
from layerseq.optim.apply import prepare_update, require_something_trains
from layerseq.optim.averages import averages, has_average
from layerseq.optim.editing import WhereParameters
from layerseq.optim.hyperparams import Hyperparams
from layerseq.optim.masks import prepare_masks
from layerseq.optim.optimizer_state import MISSING, Bookmark, Link, OptimizerState
from layerseq.optim.settings import Counters, Edited, Options, Signature
from layerseq.optim.slots import Skeleton
from layerseq.optim.store import Store
from layerseq.readonly import ReadOnly
from layerseq.upstream.flax import InitSignature, SeesFlattening
from layerseq.upstream.signals import uninterrupted
from layerseq.upstream.traces import is_tracing

Model = TypeVar("Model", bound=nnx.Module)


class _Unlisted(Follower, SeesFlattening):
    """The attributes of an `Optimizer` that Flax must not see: `nnx.state(optimizer)` would hold the model.

    Flax does not look in `__slots__`, so its copies have none of these. It refuses `__slots__` on its own
    subclasses, hence this base.
    """

    if not TYPE_CHECKING:  # mypy does not see that an `Optimizer` has a `__dict__` for its other attributes.
        __slots__ = ("_bookmark", "_clock", "_link")


# Each optimizer that has a link. By their ids, since a subclass may define `==`.
_LINKED: "weakref.WeakValueDictionary[int, Optimizer]" = weakref.WeakValueDictionary()


class Optimizer(_Unlisted, nnx.Pytree):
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
        ema: The decay of a moving average of the weights after each update, which `averaged` gives.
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

    # The fields of an `OptimizerState`, as attributes that Flax can flatten. Only `_store` is data.
    tx: optax.GradientTransformation
    wrt: Filter
    _options: Options
    _wide: bool
    _signature: Signature
    _skeleton: Skeleton
    _edited: Edited
    _store: Store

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
        state = OptimizerState.empty(tx, wrt, Options.checked(unused, accumulate, ema, master, counters))
        found = Parameters(model, wrt)
        require_paths(model, wrt, "never train")
        wide = initial.needs_float32(state.tx, state.options, found.structure.paths, found.values())
        state = state.with_clock().replace(wide=wide, link=Link(model, tuple(found.variables)))
        skeleton, pieces = migration.fresh_state(state, found)
        skeleton.require_declared(dict(state.options.counters))
        self._adopt(state.with_pieces(pieces, signature=Signature.of(found), skeleton=skeleton))

    def _read_state(self) -> OptimizerState:
        return OptimizerState(
            tx=self.tx,
            wrt=self.wrt,
            options=self._options,
            wide=self._wide,
            signature=self._signature,
            skeleton=self._skeleton,
            edited=self._edited,
            store=self._store,
            link=getattr(self, "_link", None),
            clock=getattr(self, "_clock", None),
            bookmark=getattr(self, "_bookmark", None) or Bookmark(),
        )

    def _adopt(self, state: OptimizerState) -> None:
        """All work is done before this, on values. So a call that fails has changed nothing."""
        listed = {
            "tx": state.tx,
            "wrt": state.wrt,
            "_options": state.options,
            "_wide": state.wide,
            "_signature": state.signature,
            "_skeleton": state.skeleton,
            "_edited": state.edited,
        }
        attributes = vars(self)
        with uninterrupted():
            if attributes.get("_store") is not state.store:
                self._store = nnx.data(state.store)
            for name, value in listed.items():
                if name not in attributes or attributes[name] is not value:
                    setattr(self, name, value)
            # Flax's own setter would list these as attributes.
            if state.clock is not None:
                object.__setattr__(self, "_clock", state.clock)
                object.__setattr__(self, "_bookmark", state.bookmark)
            if state.link is not None:
                object.__setattr__(self, "_link", state.link)
                _LINKED[id(self)] = self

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
        return Hyperparams(lambda: self._store)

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
        pieces = editing.state_of(self._read_state(), path)
        return ReadOnly(pieces, "Change it with optimizer.set_state(path, {name: array}).")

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
        self._adopt(editing.set_state(self._read_state(), path, state))

    def reset(self, where: WhereParameters) -> None:
        """Gives some parameters fresh state and a count of zero.

        Their average starts again too. Their scales and masks, and any schedule, go on.

        Args:
            where: As for `scale`.

        Raises:
            BadValueError: If the transformation ties all parameters together, and these are not all.
        """
        self._adopt(editing.reset(self._read_state(), where))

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
        self._adopt(editing.scale(self._read_state(), where, factor, warmup))

    def mask(self, masks: Mapping[str, ArrayLike | None] | None) -> None:
        """Sets the entries outside some masks to zero, and keeps them there.

        >>> model = nnx.Linear(2, 1, use_bias=False, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
        >>> optimizer = ls.Optimizer(model, optax.sgd(0.5))
        >>> optimizer.mask({"kernel": [[True], [False]]})
        >>> optimizer.update(model, {"kernel": jnp.ones((2, 1))})
        >>> model.kernel[...].tolist()
        [[0.5], [0.0]]

        Their gradients count as zero, also for clipping. A mask replaces the parameter's earlier one, follows
        it through edits, and is saved. Only an optimizer's first mask makes its step compile again.

        Args:
            masks: By a parameter's path, a Boolean array of its shape that is True for the entries to keep.
                None lifts that mask, and None in place of the dict lifts all.

        Raises:
            BadKeyError: If the optimizer has no such parameter.
            BadValueError: If a mask has another shape, or other values than True and False.
        """
        state, write = prepare_masks(self._read_state(), masks)
        with uninterrupted():
            write()
            self._adopt(state)

    def averaged(self, model: Model) -> Model:
        """A copy of the model with the moving average of the weights, and its own present statistics.

        >>> model = nnx.Linear(1, 1, rngs=nnx.Rngs(0))
        >>> optimizer = ls.Optimizer(model, optax.sgd(1.0), ema=0.25)
        >>> for _ in range(2):
        ...     optimizer.update(model, {"bias": jnp.ones(1), "kernel": jnp.ones((1, 1))})
        >>> model.bias[0].item(), round(optimizer.averaged(model).bias[0].item(), 4)
        (-2.0, -1.8)

        Without `ema`, a schedule-free optimizer gives the point at which Optax evaluates it.

        Args:
            model: The model that is trained. Weights that the optimizer has not seen are copied as they are.

        Raises:
            UsageError: If the optimizer was built without `ema`, and is not schedule-free.
        """
        state = self._read_state()
        if not has_average(state):
            raise UsageError("this optimizer keeps no average. Build it with ema=, such as ema=0.999.")
        graph = Graph(model)
        leaves = graph.leaves_with(averages(state, model))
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
        self._adopt(following.synced(self._read_state(), model))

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
        whole = Parameters(model, self.wrt)
        state, own = following.for_step(self._read_state(), model, whole)
        _require_not_left_behind(state, model, whole)
        gradients, used = share_of(tangent, model, whole, own)
        require_something_trains(model, tangent, own, self.wrt)
        for name, value in extra.items():
            if isinstance(value, Tangent):
                arrays, _ = share_of(value, model, whole, own)
                extra[name] = dict(zip(own.structure.paths, arrays, strict=True))
        write = prepare_update(state, own, gradients, used, extra)
        with uninterrupted():
            write()
            self._adopt(state)

    def _before_flattening(self) -> None:
        state = self._read_state()
        followed = following.follow_unseen_edits(state)
        if followed is not state:
            self._adopt(followed)

    def _following_edits(self, roots: Sequence[object]) -> Callable[[], None] | None:
        state = self._read_state()
        if state.link is not None:  # One that a compiled function has returned was made without `_adopt`.
            _LINKED[id(self)] = self
        model = following.to_follow(state, roots)
        if model is None:
            return None
        self._require_released(self._store.variables)
        if state.link is not None:
            self._require_released(Parameters(model, self.wrt).variables)
        return functools.partial(self.sync, model)

    def _stacking(self, packs: Sequence[Sequence[nnx.Variable[jax.Array]]]) -> Callable[[], None] | None:
        groups = following.groups_for(self._read_state(), packs)
        if groups is None or groups == self._store.index.groups:
            return None
        self._require_released(self._store.variables)
        return functools.partial(self._store.regroup, groups)

    def _stacked_variables(self) -> Sequence[nnx.Variable[jax.Array]]:
        return self._store.stacked_variables()

    def __repr__(self) -> str:
        count = len(self._signature.shapes)
        return f"Optimizer({count} parameters, unused={self.unused!r}, accumulate={self.accumulate})"

    __str__ = __repr__


# For the rest of layerseq. As methods, these would show among an optimizer's public names.
state_in = Optimizer._read_state
adopt = Optimizer._adopt


def serving(variables: Sequence[nnx.Variable[jax.Array]]) -> list[Optimizer]:
    """Every live optimizer that has state for one of these Variables, and can step."""
    wanted = set(map(id, variables))
    links = [(each, state_in(each).link) for each in list(_LINKED.values()) if each.tx is not MISSING]
    return [each for each, link in links if link and not wanted.isdisjoint(map(id, link.variables))]


def _require_not_left_behind(state: OptimizerState, model: nnx.Module, whole: Parameters) -> None:
    """Raises after `model = model + [head]`, where the optimizer has the old list and nobody has the head.

    A slice is no part of its model either. But it is made from the model, and so after it.
    """
    link = state.link
    if link is None or link.model is model or not isinstance(link.model, paths.Container):
        return
    modules = [node for _, node in paths.walk(model)]
    if any(node is link.model for node in modules):
        return
    own = set(map(id, paths.layers_of(link.model)))
    newer = [node for node in modules if is_built_after(node, link.model)]
    if not any(own <= set(map(id, paths.layers_of(node))) for node in newer):  # type: ignore[arg-type]
        return
    links = [state_in(each).link for each in serving(whole.variables)]
    served = {id(variable) for each in links if each for variable in each.variables}
    for path, variable in zip(whole.structure.paths, whole.variables, strict=True):
        if id(variable) not in served and not is_frozen(variable):
            raise StructureError(
                f"'{path}' would never train: the optimizer belongs to the list from which this model was "
                "built, as by `model + [layer]`. Call optimizer.sync(model), or freeze that layer. "
                "`model.append(layer)` needs neither."
            )
