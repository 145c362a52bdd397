"""`Optimizer`: any Optax transformation, with state that follows the model's layers."""

import functools
import inspect
import operator
import types
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from flax import nnx

from layerseq import functions
from layerseq.autodiff.parameters import align
from layerseq.autodiff.structure import Parameters, Structure
from layerseq.autodiff.tangent import Tangent
from layerseq.errors import BadTypeError, StructureError, UsageError, require_choice, require_count
from layerseq.graph.graph import Graph
from layerseq.keys import Immutable
from layerseq.optim import accumulate as accumulator
from layerseq.optim.hyperparams import Hyperparams
from layerseq.optim.slots import Key, Skeleton, dissect, working
from layerseq.optim.step import Settings, compiled_step, step, summarise
from layerseq.optim.store import Store
from layerseq.rolling import scope
from layerseq.rolling.rows import Layout
from layerseq.runtime.packs import Held
from layerseq.runtime.state import Follower, HeldError
from layerseq.upstream import flax
from layerseq.upstream.traces import is_tracing

Shapes = tuple[tuple[tuple[int, ...], str], ...]


class Link(NamedTuple):
    """The very model and Variables that an optimizer last saw."""

    model: nnx.Module
    variables: tuple[nnx.Variable[Any], ...]


class _Linked(Follower):
    """The link is in a slot, where Flax does not look. So its copies of an optimizer have none."""

    __slots__ = ("_link",)
    _link: Link


class Subject(Immutable):
    """The parameters that an optimizer has state for."""

    def __init__(self, structure: Structure, shapes: Shapes):
        self.structure, self.shapes = structure, shapes

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Subject) and (self.structure, self.shapes) == (other.structure, other.shapes)

    def __hash__(self) -> int:
        return hash(self.structure)

    @classmethod
    def of(cls, found: Parameters) -> "Subject":
        return cls(found.structure, tuple((kind.shape, kind.dtype.name) for kind in found.types()))

    def mismatch(self, other: "Subject", ours: str, theirs: str) -> str | None:
        """A sentence on how the two differ, or None."""
        if found := self.structure.mismatch(other.structure, ours, theirs):
            return found
        for path, a, b in zip(self.structure.paths, self.shapes, other.shapes, strict=True):
            if a != b:
                return (
                    f"'{path}' is {a[1]} of shape {a[0]} in {ours}, but {b[1]} of shape {b[0]} in {theirs}."
                )
        return None


class Optimizer(_Linked, nnx.Pytree):
    """Applies an Optax transformation to a model, and keeps its state per parameter.

    >>> model = ls.mlp([2, 4, 1], rngs=nnx.Rngs(0))
    >>> optimizer = ls.Optimizer(model, optax.adamw(1e-2))
    >>> optimizer.update(model, ls.grad(lambda model: model(jnp.ones(2)).sum())(model))

    `tx` sees the flat dict that `ls.parameters(model, wrt)` gives. With `unused="skip"`, a parameter that
    the loss did not use keeps its bits, and so do its moments and its step count. With `"zero"` it gets a
    zero gradient. A frozen parameter is always skipped. `accumulate=k` applies the mean of every k tangents.

    State follows each layer object through edits of the model, and a new layer starts fresh.
    """

    __slots__ = ()

    def __init__(
        self,
        model: nnx.Module,
        tx: optax.GradientTransformation,
        wrt: Any = nnx.Param,
        unused: str = "skip",
        accumulate: int = 1,
    ):
        self._configure(tx, wrt, unused, accumulate)
        found = Parameters(model, wrt)
        self._adopt(Subject.of(found), *self._fresh(found.structure.paths, found.values()), grown=False)
        self._relink(model, found)

    def _configure(self, tx: Any, wrt: Any, unused: str, accumulate: int) -> None:
        if not (callable(getattr(tx, "init", None)) and callable(getattr(tx, "update", None))):
            raise BadTypeError(f"tx must be an Optax transformation, such as optax.adam(1e-3); got {tx!r}.")
        require_choice("unused", unused, "skip", "zero")
        self.accumulate = require_count("accumulate", accumulate)
        self.tx = tx.gradient_transformation() if isinstance(tx, optax.MultiSteps) else tx
        self.wrt = tuple(wrt) if isinstance(wrt, list) else wrt
        self.unused = unused

    @property
    def hyperparams(self) -> Hyperparams:
        """The values that `optax.inject_hyperparams` holds, to read and to set. Setting compiles nothing."""
        return Hyperparams(self._store)

    def state_of(self, path: str) -> dict[str, jax.Array]:
        """One parameter's state, by its place in the Optax state, as of the last update or sync.

        >>> optimizer = ls.Optimizer(nnx.Linear(2, 1, rngs=nnx.Rngs(0)), optax.adam(1e-2))
        >>> list(optimizer.state_of("kernel"))
        ['0/count', '0/mu', '0/nu']
        """
        if path not in self._subject.structure.index:
            raise StructureError(f"the optimizer has no parameter '{path}'.")
        pairs = zip(self._store.index.buckets, self._store.arrays(), strict=True)
        return {b.slot: a[b.owners.index(path)] if b.stacked else a for b, a in pairs if path in b.owners}

    def sync(self, model: nnx.Module) -> None:
        """Follows edits of the model. Only a function under `jax.jit` or `nnx.jit` needs this first."""
        if is_tracing():
            raise UsageError("sync cannot run inside a transform, where layers are copies. Call it before.")
        self._follow(model, Parameters(model, self.wrt))

    def update(self, model: nnx.Module, tangent: Mapping[str, Any], **extra: Any) -> None:
        """Takes one step, in place. `extra` goes to the transformation.

        `tangent` is a `Tangent`, or `nnx.grad`'s result or a dict by path, in which all counts as used.
        """
        found = Parameters(model, self.wrt)
        gradients, used = align(tangent, model, found)
        before, link = dict(vars(self)), link_of(self)
        self._follow(model, found)
        try:
            self._apply(found, gradients, used, extra)
        except BaseException:
            vars(self).update(before)
            if link:
                object.__setattr__(self, "_link", link)
            raise

    def keywords(self) -> frozenset[str]:
        """Which of `value`, `grad` and `value_fn` a part of the transformation can take."""
        offered, taken = frozenset({"value", "grad", "value_fn"}), set[str]()
        for function in Graph(self.tx.update).nodes:
            if isinstance(function, types.FunctionType):
                parameters = list(inspect.signature(function, follow_wrapped=False).parameters.values())
                taken.update(p.name for i, p in enumerate(parameters) if i > 2 or p.kind is p.KEYWORD_ONLY)
                takes_any = len(parameters) > 2 and parameters[-1].kind is parameters[-1].VAR_KEYWORD
                taken.update(offered if takes_any and not functions.is_framework(function) else ())
        return offered & taken

    def __repr__(self) -> str:
        count = len(self._subject.shapes)
        return f"Optimizer({count} parameters, unused={self.unused!r}, accumulate={self.accumulate})"

    __str__ = __repr__

    def _fresh(self, names: tuple[str, ...], values: list[Any]) -> tuple[Skeleton, dict[Key, Any]]:
        def initial(values: list[Any]) -> dict[Key, Any]:
            tree = dict(zip(names, map(working, values), strict=True))
            skeleton, pieces = dissect(self.tx.init(tree), names)
            skeletons.append(skeleton)
            return pieces | (accumulator.initial(tree) if self.accumulate > 1 else {})

        skeletons: list[Skeleton] = []
        if any(isinstance(value, jax.ShapeDtypeStruct) for value in values):
            pieces = jax.eval_shape(lambda values: OrderedDict(initial(values)), values)
        else:
            pieces = initial(values)
        return skeletons[0], pieces

    def _adopt(self, subject: Subject, skeleton: Skeleton, pieces: Mapping[Key, Any], grown: bool) -> None:
        self._store = Store(pieces)
        self._subject, self._skeleton, self._grown = subject, skeleton, grown

    def _relink(self, model: Any, found: Parameters) -> None:
        link = link_of(self)
        if not (link and link.model is model and _are_same(link.variables, found.variables)):
            object.__setattr__(self, "_link", Link(model, tuple(found.variables)))

    def _preparation(self, roots: Sequence[Any], columns: list[list[Any]]) -> Callable[[], None] | None:
        action = self._sync_for(roots) or self._regroup_as(columns)
        if action and any(type(array) is Held for array in self._store.arrays()):
            raise HeldError
        return action

    def _sync_for(self, roots: Sequence[Any]) -> Callable[[], None] | None:
        """The sync that a call needs. One that would move state to another model is left to `update`."""
        link = link_of(self)
        if link and any(root is link.model for root in roots):
            found = Parameters(link.model, self.wrt)
            if _are_same(link.variables, found.variables) and Subject.of(found) == self._subject:
                return None
            if any(type(flax.value_of(variable)) is Held for variable in found.variables):
                raise HeldError
            return functools.partial(self.sync, link.model)
        model = copy_among(self, roots) if link is None or any(root is self for root in roots) else None
        return None if model is None else functools.partial(self.sync, model)

    def _regroup_as(self, columns: list[list[Any]]) -> Callable[[], None] | None:
        if not (link := link_of(self)):
            return None
        path_of = dict(zip(map(id, link.variables), self._subject.structure.paths, strict=True))
        named = [tuple(path_of[id(v)] for v in column if id(v) in path_of) for column in columns]
        groups = tuple(sorted(group for group in named if len(group) > 1))
        return None if groups == self._store.index.groups else functools.partial(self._store.regroup, groups)

    def _follow(self, model: Any, found: Parameters) -> None:
        subject, old = Subject.of(found), self._subject
        link = link_of(self)
        was = {id(variable): number for number, variable in enumerate(link.variables if link else ())}
        sources = [was.get(id(variable)) for variable in found.variables]
        if link is None or (link.model is not model and not any(s is not None for s in sources)):
            # A copy of the model or of the optimizer: only paths can tell what belongs where.
            if mismatch := old.mismatch(subject, "the optimizer", "the model"):
                raise StructureError(mismatch + (_IN_TRANSFORM if is_tracing() and not link else _UNRELATED))
            if is_tracing():
                return
        elif sources == list(range(len(was))) and (subject.structure.paths, subject.shapes) == (
            old.structure.paths,
            old.shapes,
        ):
            self._subject = old if subject == old else subject
        else:
            self._migrate(subject, found, sources)
        self._relink(model, found)

    def _migrate(self, subject: Subject, found: Parameters, sources: list[int | None]) -> None:
        names, old = subject.structure.paths, self._subject
        renamed: dict[str | None, str | None] = {None: None}
        for path, source, (shape, _) in zip(names, sources, subject.shapes, strict=True):
            if source is not None and old.shapes[source][0] == shape:
                renamed[old.structure.paths[source]] = path
        skeleton, pieces = self._fresh(names, found.values())
        grown = self._grown or len(renamed) - 1 < len(names)
        for (slot, owner), value in self._store.pieces():
            key = (slot, renamed.get(owner, ""))
            if key in pieces and np.shape(pieces[key]) == value.shape:
                pieces[key] = value
            elif key in pieces:
                grown = True
        self._adopt(subject, skeleton, pieces, grown)
        stacked = [part for part in Layout.of(found.values()).parts if not isinstance(part, int)]
        self._store.regroup(tuple(sorted(tuple(names[index] for index in part) for part in stacked)))

    def _apply(self, found: Parameters, gradients: list[Any], used: list[Any], extra: dict[str, Any]) -> None:
        names, values, frozen = found.structure.paths, found.values(), found.frozen()
        index = found.structure.index
        layout = Layout.grouped(len(names), [[index[p] for p in group] for group in self._store.index.groups])
        members = [(part,) if isinstance(part, int) else part for part in layout.parts]
        flags = [[summarise([column[i] for i in group]) for group in members] for column in (used, frozen)]
        skip = self.unused == "skip"
        idle = [path for path, a, b in zip(names, used, frozen, strict=True) if skip and (a is not True or b)]
        extra = {name: dict(value) if isinstance(value, Tangent) else value for name, value in extra.items()}
        settings = Settings(
            self._skeleton,
            self._store.index.buckets,
            names,
            tuple(tuple(names[i] for i in group) for group in members),
            skip,
            self.accumulate,
            idle[0] if idle else None,
            self._grown,
        )
        run: Any = step
        if not is_tracing():  # Flags become arguments, so that a change of task compiles little.
            run = compiled_step
            flags = [
                [
                    np.broadcast_to(f, len(g)) if isinstance(f, bool) else f
                    for f, g in zip(c, members, strict=True)
                ]
                for c in flags
            ]
        packs = layout.pack(values)
        with scope.finished("update"):
            arrays = list(zip(packs, layout.pack(gradients), *flags, strict=True))
            new, state = run(settings, self.tx, extra, arrays, self._store.arrays())
        changed = [a is not b for a, b in zip(new, packs, strict=True)]
        moved = layout.unpack(new)
        for group, is_changed in zip(members, changed, strict=True):
            for i in group if is_changed else ():
                found.variables[i].set_raw_value(moved[i])
        self._store.assign(state)


def link_of(optimizer: Optimizer) -> Link | None:
    """The model that an optimizer last saw. A copy of an optimizer has seen none."""
    return getattr(optimizer, "_link", None)


def copy_among(optimizer: Optimizer, roots: Sequence[Any]) -> nnx.Module | None:
    """The one module among `roots` that has the optimizer's parameters by path and shares none by
    identity.
    """
    link = link_of(optimizer)
    known = set(map(id, link.variables if link else ()))
    candidates = [(root, Parameters(root, optimizer.wrt)) for root in roots if isinstance(root, nnx.Module)]
    if any(not known.isdisjoint(map(id, found.variables)) for _, found in candidates):
        return None
    alike = [root for root, found in candidates if Subject.of(found) == optimizer._subject]
    return alike[0] if len(alike) == 1 else None


def _are_same(a: Sequence[Any], b: Sequence[Any]) -> bool:
    return len(a) == len(b) and all(map(operator.is_, a, b))


_IN_TRANSFORM = " If the model was edited, call optimizer.sync(model) before the jitted function."
_UNRELATED = (
    " The optimizer cannot follow an edit of a copy: call optimizer.sync(model) after copying either,"
    " and before the edit. For another model, build another Optimizer."
)
