"""`Optimizer`: any Optax transformation, with state that follows the model's layers."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from layerseq.arrays import Leaf, require_not_held, type_of
from layerseq.autodiff.parameters import share_of
from layerseq.autodiff.structure import Filter, Parameters
from layerseq.autodiff.tangent import Tangent
from layerseq.errors import BadTypeError, StructureError, UsageError
from layerseq.graph.graph import Graph
from layerseq.optim import copies, initial
from layerseq.optim.apply import apply, warn_of_futility
from layerseq.optim.hyperparams import Hyperparams
from layerseq.optim.link import Link, Linked
from layerseq.optim.settings import Counters, Edited, Options, Subject
from layerseq.optim.slots import Key, Skeleton
from layerseq.optim.store import Store
from layerseq.rolling.rows import Layout
from layerseq.runtime.notices import warn
from layerseq.runtime.packs import Held, current_value
from layerseq.runtime.state import HeldError
from layerseq.upstream.traces import is_tracer, is_tracing

Model = TypeVar("Model", bound=nnx.Module)


class Optimizer(Linked, nnx.Pytree):
    """Applies an Optax transformation to a model or a part of one, and keeps its state per parameter.

    >>> model = ls.mlp([2, 4, 1], rngs=nnx.Rngs(0))
    >>> optimizer = ls.Optimizer(model, optax.adamw(1e-2))
    >>> optimizer.update(model, ls.grad(lambda model: model(jnp.ones(2)).sum())(model))

    State follows each layer object through edits of the model, and a new layer starts fresh. A frozen
    parameter is always skipped, and takes no memory until it first trains.

    Args:
        model: The module to train: a whole model, a submodule or a slice. Given a larger model later, the
            optimizer trains only this part of it.
        tx: The transformation. It sees the flat dict that `ls.parameters(model, wrt)` gives.
        wrt: An NNX filter for the Variables to train.
        unused: With "skip", a parameter that the loss did not use stays exactly as it is, and so do its
            moments and its step count. With "zero", it gets a zero gradient.
        accumulate: Applies the mean of every so many tangents.
        ema: The decay of a moving average of the weights, which `averaged` gives.
        master: Keeps float32 copies of 16-bit weights, so that small updates add up.
        counters: For each step counter in the state of a transformation of your own, by name, whether it
            counts for each "parameter" or is "global".

    Raises:
        BadTypeError: If `tx` is no Optax transformation, or `model` no NNX module.
        BadValueError: If an option is out of range.
    """

    __slots__ = ()
    _options: Options

    def __init__(
        self,
        model: nnx.Module,
        tx: optax.GradientTransformation,
        wrt: Filter = nnx.Param,
        unused: Literal["skip", "zero"] = "skip",
        accumulate: int = 1,
        *,
        ema: float | None = None,
        master: bool = False,
        counters: Counters | None = None,
    ):
        self.configure(tx, wrt, Options.checked(unused, accumulate, ema, master, counters))
        found = Parameters(model, wrt)
        self._wide = initial.needs_float32(self.tx, self._options, found.structure.paths, found.values())
        self.adopt(Subject.of(found), *self._fresh(found), Edited())
        self._skeleton.require_declared(dict(self._options.counters))
        self.relink(Link(model, tuple(found.variables)))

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
        return Hyperparams(self._store)

    def state_of(self, path: str) -> dict[str, jax.Array]:
        """One parameter's state, by its place in the Optax state, as of the last update or sync.

        >>> optimizer = ls.Optimizer(nnx.Linear(2, 1, rngs=nnx.Rngs(0)), optax.adam(1e-2))
        >>> list(optimizer.state_of("kernel"))
        ['0/count', '0/mu', '0/nu']

        Args:
            path: The parameter's path in the optimizer's own module.

        Raises:
            StructureError: If the optimizer has no such parameter.
        """
        names = self._subject.structure.paths
        if path not in self._subject.structure.index:
            raise StructureError(f"the optimizer has no parameter '{path}'.")
        require_not_held(self._store.arrays())
        pairs = zip(self._store.index.buckets, self._store.arrays(), strict=True)
        state = {b.slot: a[b.owners.index(path)] if b.stacked else a for b, a in pairs if path in b.owners}
        shapes, link = dict(zip(names, self._subject.shapes, strict=True)), self.link()
        if deferred := [slot for slot, piece in state.items() if initial.is_deferred(piece, shapes[path][0])]:
            values = (
                [v.get_raw_value() for v in link.variables]
                if link
                else [jnp.zeros(*s) for s in shapes.values()]
            )
            pieces = initial.fresh(self.tx, self._options, self._wide, names, values, set(names) - {path})[1]
            state.update((slot, pieces[slot, path]) for slot in deferred)
        return state

    def averaged(self, model: Model) -> Model:
        """A copy of the model with the moving average of the weights, and its own present statistics.

        >>> model = nnx.Linear(1, 1, rngs=nnx.Rngs(0))
        >>> optimizer = ls.Optimizer(model, optax.sgd(1.0), ema=0.75)
        >>> optimizer.update(model, {"bias": jnp.ones(1), "kernel": jnp.ones((1, 1))})
        >>> model.bias[...].tolist(), optimizer.averaged(model).bias[...].tolist()
        ([-1.0], [-0.25])

        Args:
            model: The model that is trained. Weights that the optimizer has not seen are copied as they are.

        Raises:
            UsageError: If the optimizer was built without `ema`.
        """
        if self._options.ema is None:
            raise UsageError("this optimizer keeps no average. Build it with ema=, such as ema=0.999.")
        graph = Graph(model)
        leaves = list(graph.leaves)
        for variable, average in self.averages(model):
            leaves[graph.starts[graph.numbers[id(variable)]]] = average
        require_not_held(leaves)
        return graph.copy(leaves)

    def sync(self, model: nnx.Module) -> None:
        """Follows edits of the model, and serves all of it.

        A function under `jax.jit` or `nnx.jit` needs this first.

        Args:
            model: The optimizer's module after an edit, or a new one that holds some of its layers.

        Raises:
            StructureError: If the model is unrelated, and has other parameters.
            UsageError: Inside a transform.
        """
        if is_tracing():
            raise UsageError("sync cannot run inside a transform, where layers are copies. Call it before.")
        with self._all_or_nothing():
            self._follow(model, Parameters(model, self.wrt))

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
        """
        with self._all_or_nothing():
            whole = Parameters(model, self.wrt)
            own = self.meet(model, whole)
            gradients, used = share_of(tangent, model, whole, own)
            warn_of_futility(model, tangent, own, self.wrt)
            for name, value in extra.items():
                if isinstance(value, Tangent):
                    extra[name] = dict(
                        zip(own.structure.paths, share_of(value, model, whole, own)[0], strict=True)
                    )
            apply(self, own, gradients, used, extra)
            if (clock := getattr(self, "_clock", None)) is not None:
                clock.set_raw_value(clock.get_raw_value() + 1)

    def __repr__(self) -> str:
        count = len(self._subject.shapes)
        return f"Optimizer({count} parameters, unused={self.unused!r}, accumulate={self.accumulate})"

    __str__ = __repr__

    # What follows is the interface for the rest of layerseq.

    def configure(self, tx: optax.GradientTransformation, wrt: Filter, options: Options) -> None:
        """Sets all that is no state."""
        if not (callable(getattr(tx, "init", None)) and callable(getattr(tx, "update", None))):
            raise BadTypeError(f"tx must be an Optax transformation, such as optax.adam(1e-3); got {tx!r}.")
        self.tx = tx.gradient_transformation() if isinstance(tx, optax.MultiSteps) else tx
        self.wrt = tuple(wrt) if isinstance(wrt, list) else wrt
        self._options = options

    def adopt(self, subject: Subject, skeleton: Skeleton, pieces: Mapping[Key, Leaf], edited: Edited) -> None:
        """Replaces the state."""
        self._store = nnx.data(Store(pieces))
        self._subject, self._skeleton, self._edited = subject, skeleton, edited

    def relink(self, link: Link) -> None:
        """Makes these the Variables that the state belongs to."""
        object.__setattr__(self, "_link", link)
        self.clock()

    def clock(self) -> nnx.Variable[Leaf]:
        """The Variable that counts the updates."""
        if not hasattr(self, "_clock"):
            object.__setattr__(self, "_clock", nnx.OptState(jnp.zeros((), jnp.int32)))
        return self._clock

    def catch_up(self) -> None:
        """Sets the clock to Optax's own step counts if those are ahead, as they are in Flax's copies."""
        slots = {leaf.slot for leaf in self._skeleton.leaves if leaf.slot.endswith("count")}
        pairs = zip(self._store.index.buckets, map(current_value, self._store.variables), strict=True)
        counts = [array for b, array in pairs if b.slot in slots and jnp.issubdtype(array.dtype, jnp.integer)]
        steps = max((int(np.max(array.addressable_data(0), initial=0)) for array in counts), default=0)
        if steps > self.steps():
            self.clock().set_raw_value(jnp.int32(steps))

    def steps(self) -> int:
        """How many updates it has made."""
        return int(current_value(self.clock()).addressable_data(0))

    def averages(self, model: nnx.Module) -> Iterator[tuple[nnx.Variable[Leaf], jax.Array]]:
        """Each Variable of `model` that has a moving average, with that in its own dtype."""
        if self._options.ema is None:
            return
        found, link = Parameters(model, self.wrt), self.link()
        variables = link.variables if link else ()
        present = set(map(id, Parameters(model, nnx.Everything()).variables))
        if present.isdisjoint(map(id, variables)):
            self._require_copy(found)
            variables = tuple(found.variables)
        by_path = dict(zip(self._subject.structure.paths, variables, strict=False))
        for (_, path), average in self._store.pieces(copies.AVERAGE):
            kind = type_of(by_path[str(path)].get_raw_value())
            if id(by_path[str(path)]) in present and average.shape == kind.shape:
                yield by_path[str(path)], average.astype(kind.dtype)

    def meet(self, model: nnx.Module, whole: Parameters) -> Parameters:
        """The parameters to train when given `model`, of which `whole` has all. The state follows them."""
        link = self.link()
        if link is None or link.model is model:
            return self._follow(model, whole)
        own = self._own_parameters(link)
        inside = set(map(id, Parameters(model, nnx.Everything()).variables))
        is_part = bool(own.variables) and inside.issuperset(map(id, own.variables))
        if not is_part or ({*map(id, whole.variables)} == {*map(id, own.variables)} and link.role != "part"):
            return self._follow(model, whole)
        if link.role == "whole" or (
            link.role is None and not is_tracer(current_value(self.clock())) and self.steps()
        ):
            warn(
                "this optimizer has stepped its own module, and now trains all of a larger model that holds "
                "it. Call optimizer.sync(model) first if you mean that; to train only the part, build a new "
                "Optimizer."
            )
            return self._follow(model, whole)
        if link.role is None:
            self.relink(link._replace(role="part"))
        return self._follow(link.model, own)

    def _own_parameters(self, link: Link) -> Parameters:
        if link.model is None:
            return Parameters.known(self._subject.structure, link.variables)
        return Parameters(link.model, self.wrt)

    @contextlib.contextmanager
    def _all_or_nothing(self) -> Iterator[None]:
        before, link = dict(vars(self)), self.link()
        try:
            yield
        except BaseException:
            vars(self).update(before)
            if link:
                self.relink(link)
            raise

    def _fresh(self, found: Parameters) -> tuple[Skeleton, dict[Key, Leaf]]:
        names = found.structure.paths
        frozen = {path for path, is_frozen in zip(names, found.frozen(), strict=True) if is_frozen}
        skeleton, pieces = initial.fresh(self.tx, self._options, self._wide, names, found.values(), frozen)
        return skeleton, initial.placed(pieces, dict(zip(names, found.variables, strict=True)))

    def _require_copy(self, found: Parameters) -> None:
        """For a copy of the model or of the optimizer, only paths can tell what belongs where."""
        if mismatch := self._subject.mismatch(Subject.of(found), "the optimizer", "the model"):
            raise StructureError(
                mismatch + (_IN_TRANSFORM if is_tracing() and not self.link() else _UNRELATED)
            )

    def _follow(self, model: nnx.Module | None, found: Parameters) -> Parameters:
        subject, old, link = Subject.of(found), self._subject, self.link()
        was = {id(variable): number for number, variable in enumerate(link.variables if link else ())}
        sources = [was.get(id(variable)) for variable in found.variables]
        is_copy = link is None or (link.model is not model and all(source is None for source in sources))
        if is_copy:
            self._require_copy(found)
            sources = list(range(len(sources)))
        is_same = (subject.structure.paths, subject.shapes) == (old.structure.paths, old.shapes)
        if not is_same or sources != list(range(len(sources))) or self._has_thawed(found):
            self._migrate(subject, found, sources)
        elif subject != old:
            self._subject = subject
        if not (link and link.model is model and link.is_of(found.variables)) and not (
            is_copy and is_tracing()
        ):
            self.relink(
                Link(model, tuple(found.variables), link.role if link and link.model is model else None)
            )
        return found

    def _has_thawed(self, found: Parameters) -> bool:
        """Whether a parameter that has no moments yet is about to train."""
        shapes, index, frozen = self._subject.shapes, found.structure.index, found.frozen()
        return any(
            not frozen[index[owner]] and 0 not in shapes[index[owner]][0]
            for bucket, array in zip(self._store.index.buckets, self._store.arrays(), strict=True)
            if type_of(array).shape[bucket.stacked :] == (0,)
            for owner in bucket.owners
            if owner is not None
        )

    def _migrate(self, subject: Subject, found: Parameters, sources: list[int | None]) -> None:
        names, old = subject.structure.paths, self._subject
        renamed: dict[str | None, str | None] = {None: None}
        for path, source, (shape, _) in zip(names, sources, subject.shapes, strict=True):
            if source is not None and old.shapes[source][0] == shape:
                renamed[old.structure.paths[source]] = path
        skeleton, pieces = self._fresh(found)
        grown = self._edited.grown or len(renamed) - 1 < len(names)
        for (slot, owner), value in self._store.pieces():
            key = (slot, renamed.get(owner, ""))
            if key not in pieces or (owner and value.shape == (0,)):
                continue
            if np.shape(pieces[key]) == value.shape or (owner and np.shape(pieces[key]) == (0,)):
                pieces[key] = value
            else:
                grown = True
        # Optax sees the parameters sorted by path.
        reordered = self._edited.reordered or [
            renamed.get(path) for path in sorted(old.structure.paths)
        ] != sorted(names)
        self.adopt(subject, skeleton, pieces, Edited(grown, reordered))
        stacked = [part for part in Layout.of(found.values()).parts if not isinstance(part, int)]
        self._store.regroup(tuple(sorted(tuple(names[index] for index in part) for part in stacked)))

    def _preparation(
        self, roots: Sequence[Any], graph: Graph, columns: list[list[Any]]
    ) -> Callable[[], None] | None:
        if action := self._sync_for(roots) or self._regroup_as(columns):
            if any(type(array) is Held for array in self._store.arrays()):
                raise HeldError
            return action
        # A trace cannot read the clock, so it is told beforehand what `meet` will want to know.
        if (link := self.link()) and link.role is None:
            known = set(map(id, link.variables))
            if (
                any(isinstance(v, nnx.Param) and id(v) not in known for v in graph.variables.values())
                and self.steps()
            ):
                return functools.partial(self.relink, link._replace(role="whole"))
        return None

    def _sync_for(self, roots: Sequence[Any]) -> Callable[[], None] | None:
        """The sync that a call on the optimizer's own model needs. Any other is left to `update`."""
        link = self.link()
        if link and link.model is not None and any(root is link.model for root in roots):
            found = Parameters(link.model, self.wrt)
            if (
                link.is_of(found.variables)
                and Subject.of(found) == self._subject
                and not self._has_thawed(found)
            ):
                return None
            if any(type(variable.get_raw_value()) is Held for variable in found.variables):
                raise HeldError
            return functools.partial(self.sync, link.model)
        model = self.copy_among(roots) if link is None or any(root is self for root in roots) else None
        return None if model is None else functools.partial(self.sync, model)

    def _regroup_as(self, columns: list[list[Any]]) -> Callable[[], None] | None:
        if not (link := self.link()):
            return None
        path_of = dict(zip(map(id, link.variables), self._subject.structure.paths, strict=True))
        named = [tuple(path_of[id(v)] for v in column if id(v) in path_of) for column in columns]
        groups = tuple(sorted(group for group in named if len(group) > 1))
        return None if groups == self._store.index.groups else functools.partial(self._store.regroup, groups)

    def copy_among(self, roots: Sequence[Any]) -> nnx.Module | None:
        """The one module among `roots` that has the same parameters by path, if none has any by identity."""
        link = self.link()
        known = set(map(id, link.variables if link else ()))
        candidates = [(root, Parameters(root, self.wrt)) for root in roots if isinstance(root, nnx.Module)]
        if any(not known.isdisjoint(map(id, found.variables)) for _, found in candidates):
            return None
        alike = [root for root, found in candidates if Subject.of(found) == self._subject]
        return alike[0] if len(alike) == 1 else None


_IN_TRANSFORM = (
    " If the model was edited, call optimizer.sync(model) before the jitted function. An optimizer for a part"
    " needs that part and its own tangent there."
)
_UNRELATED = (
    " The optimizer cannot follow an edit of a copy: call optimizer.sync(model) after copying either,"
    " and before the edit. For another model, build another Optimizer."
)
