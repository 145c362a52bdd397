"""An optimizer's state, and how it follows the parameters of a model through edits and copies."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from layerseq.arrays import Leaf, type_of
from layerseq.autodiff.structure import Filter, Parameters
from layerseq.errors import BadTypeError, StructureError
from layerseq.graph.graph import Graph
from layerseq.optim import copies, initial
from layerseq.optim.settings import Edited, Options, Subject
from layerseq.optim.slots import PieceKey, Skeleton
from layerseq.optim.store import Store
from layerseq.paths import Node
from layerseq.rolling.rows import Layout
from layerseq.runtime.notices import warn
from layerseq.runtime.packs import Held, current_value
from layerseq.runtime.state import Follower, HeldError
from layerseq.upstream.traces import is_tracer, is_tracing

_IN_TRANSFORM = (
    " If the model was edited, call optimizer.sync(model) before the jitted function. An optimizer for a part"
    " needs that part and its own tangent there."
)
_UNRELATED = (
    " The optimizer cannot follow an edit of a copy: call optimizer.sync(model) after copying either,"
    " and before the edit. For another model, build another Optimizer."
)


class Link(NamedTuple):
    """The very module and Variables that an optimizer last saw."""

    model: nnx.Module | None  # None for a slice that was loaded from a file
    variables: tuple[nnx.Variable[Leaf], ...]
    # "part" once it was given a larger model; "whole" if it is known to have stepped its own module before
    # that.
    role: Literal["part", "whole", None] = None

    def is_of(self, variables: Sequence[nnx.Variable[Leaf]]) -> bool:
        """Whether these are its Variables, in order."""
        return len(variables) == len(self.variables) and all(map(operator.is_, variables, self.variables))


class Linked(Follower):
    """What an optimizer keeps in slots, where Flax does not look. So Flax's copies of it have neither."""

    __slots__ = ("_clock", "_link")
    _link: Link
    _clock: nnx.Variable[Leaf]  # how many updates it has made

    def link(self) -> Link | None:
        return getattr(self, "_link", None)


class Following(Linked, nnx.Pytree):
    """The part of `Optimizer` that the rest of layerseq uses."""

    __slots__ = ()
    _options: Options
    _wide: bool  # whether Optax sees bfloat16 as float32

    def _sync(self, model: nnx.Module) -> None:
        with self._all_or_nothing():
            self._follow(model, Parameters(model, self.wrt))

    def configure(self, tx: optax.GradientTransformation, wrt: Filter, options: Options) -> None:
        """Sets all that is no state."""
        if not (callable(getattr(tx, "init", None)) and callable(getattr(tx, "update", None))):
            raise BadTypeError(f"tx must be an Optax transformation, such as optax.adam(1e-3); got {tx!r}.")
        self.tx = tx.gradient_transformation() if isinstance(tx, optax.MultiSteps) else tx
        self.wrt = tuple(wrt) if isinstance(wrt, list) else wrt
        self._options = options

    def adopt(
        self, subject: Subject, skeleton: Skeleton, pieces: Mapping[PieceKey, Leaf], edited: Edited
    ) -> None:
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
                "it. Call optimizer.sync(model) first if you mean that; to train only the part, "
                "build a new Optimizer."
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

    def _fresh(self, found: Parameters) -> tuple[Skeleton, dict[PieceKey, Leaf]]:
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
        self, roots: Sequence[Node], graph: Graph, columns: list[list[Node]]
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

    def _sync_for(self, roots: Sequence[Node]) -> Callable[[], None] | None:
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
            return functools.partial(self._sync, link.model)
        model = self.copy_among(roots) if link is None or any(root is self for root in roots) else None
        return None if model is None else functools.partial(self._sync, model)

    def _regroup_as(self, columns: list[list[Node]]) -> Callable[[], None] | None:
        if not (link := self.link()):
            return None
        path_of = dict(zip(map(id, link.variables), self._subject.structure.paths, strict=True))
        named = [tuple(path_of[id(v)] for v in column if id(v) in path_of) for column in columns]
        groups = tuple(sorted(group for group in named if len(group) > 1))
        return None if groups == self._store.index.groups else functools.partial(self._store.regroup, groups)

    def copy_among(self, roots: Sequence[Node]) -> nnx.Module | None:
        """The one module among `roots` that has the same parameters by path, if none has any by identity."""
        link = self.link()
        known = set(map(id, link.variables if link else ()))
        candidates = [(root, Parameters(root, self.wrt)) for root in roots if isinstance(root, nnx.Module)]
        if any(not known.isdisjoint(map(id, found.variables)) for _, found in candidates):
            return None
        alike = [root for root, found in candidates if Subject.of(found) == self._subject]
        return alike[0] if len(alike) == 1 else None
