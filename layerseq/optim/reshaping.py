"""Takes every optimizer's state along when units are pruned, reordered, added or reset."""

import dataclasses
import functools
import gc
from collections.abc import Callable, Mapping, Sequence

import jax
import numpy as np
from flax import nnx

from layerseq.arrays import Shape, require_not_held
from layerseq.devices import placed_like
from layerseq.errors import StructureError
from layerseq.optim import initial, own_slots
from layerseq.optim.moves import FRESH, Change, Move, moved
from layerseq.optim.optimizer import Optimizer, adopt, serving, state_in
from layerseq.optim.optimizer_state import OptimizerState
from layerseq.optim.own_slots import Young
from layerseq.optim.roles import roles_of
from layerseq.optim.slots import PieceKey, Pieces
from layerseq.upstream.optax import is_uniform
from layerseq.upstream.traces import is_tracer


def study(variables: Sequence[nnx.Variable[jax.Array]]) -> None:
    """Observes the optimizers of these Variables now, so that `prepare` need not compile for that."""
    for _, state in _optimizers_of(variables):
        roles_of(state)


def prepare(changes: Sequence[Change]) -> Callable[[], None]:
    """Checks that every optimizer can follow these changes. The function returned lets them."""
    try:
        writes = _prepare_writes(changes)
    except StructureError:
        writes = None
    # Outside the handler, since the traceback would keep the optimizer alive.
    if writes is None:
        gc.collect()  # An optimizer that the user has dropped may live on in a cycle, and must not refuse.
        writes = _prepare_writes(changes)

    def write_all() -> None:
        for write in writes:
            write()

    return write_all


def _prepare_writes(changes: Sequence[Change]) -> list[Callable[[], None]]:
    variables = [change.variable for change in changes]
    return [_Reshaping(*pair, changes).prepare_write() for pair in _optimizers_of(variables)]


def _optimizers_of(variables: Sequence[nnx.Variable[jax.Array]]) -> list[tuple[Optimizer, OptimizerState]]:
    """The optimizers of these Variables, but for any that was made inside a transform and ended with it."""
    pairs = [(each, state_in(each)) for each in serving(variables)]
    return [(each, state) for each, state in pairs if not any(map(is_tracer, state.store.arrays()))]


class _Reshaping:
    """The new state of one optimizer. It goes by the paths that the optimizer last saw."""

    def __init__(self, optimizer: Optimizer, state: OptimizerState, changes: Sequence[Change]):
        assert state.link is not None
        self._optimizer = optimizer
        self._variables = state.link.variables
        self._state = state
        self._store = state.store
        require_not_held(self._store.arrays())
        signature = state.signature
        self._names = signature.structure.paths
        path_of = dict(zip(map(id, self._variables), self._names, strict=True))
        self._changes = {path_of[id(each.variable)]: each for each in changes if id(each.variable) in path_of}
        self._shapes = {path: shape for path, (shape, _) in zip(self._names, signature.shapes, strict=True)}
        self._new_shapes = self._shapes | {path: change.value.shape for path, change in self._changes.items()}
        for path, change in self._changes.items():
            if np.shape(change.variable.get_raw_value()) != self._shapes[path]:
                raise StructureError(
                    f"'{path}' was resized by hand, and one of its optimizers still has state for the old "
                    "shape. Call optimizer.set_state or optimizer.reset for it first."
                )

    def prepare_write(self) -> Callable[[], None]:
        """The function that puts the new state in."""
        stuck = self._stuck()
        pieces = self._remade(stuck)
        rows: dict[PieceKey, np.ndarray] = {}
        for path, own in self._following(stuck).items():
            rows.update({(slot, path): piece for slot, piece in self._moved(path, own).items()})
        if self._new_shapes == self._shapes and not pieces and self._store.keys() >= rows.keys():
            return functools.partial(self._store.assign, self._store.arrays_with(rows))
        return self._anew(rows, pieces)

    def _following(self, stuck: Sequence[PieceKey]) -> dict[str, dict[str, np.ndarray]]:
        """For each changed parameter, its pieces that have an entry for each weight."""
        found: dict[str, dict[str, np.ndarray]] = {path: {} for path in self._changes}
        for (slot, owner), piece in self._store.on_host(found).items():
            if (slot, owner) not in stuck and piece.shape == self._shapes[str(owner)]:
                found[str(owner)][slot] = piece
        return found

    def _moved(self, path: str, own: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """One parameter's pieces with their units moved, and with what new units start from."""
        _, moves, value = self._changes[path]
        if not any((sources == FRESH).any() for _, sources in moves):
            return {slot: moved(piece, moves, np.zeros(())) for slot, piece in own.items()}
        roles = roles_of(self._state)
        # A transformation with weights of its own would not see that a step was held back.
        can_hold = not roles.weights and any(own[slot].any() for slot in roles.sizes & own.keys())
        if can_hold and Young.NAME not in own:
            own = {**own, Young.NAME: np.zeros(self._shapes[path], Young.STEPS.dtype)}
        new = {}
        for slot, piece in own.items():
            if slot in own_slots.BY_NAME:
                new[slot] = moved(piece, moves, own_slots.BY_NAME[slot].for_new_units(value))
            elif slot in roles.weights:
                new[slot] = moved(piece, moves, np.asarray(value))
            elif slot in roles.sizes and Young.NAME not in own:
                new[slot] = _with_mean_of_old(piece, moves)
            else:
                new[slot] = moved(piece, moves, np.asarray(roles.starts.get(slot, 0)))
        return new

    def _stuck(self) -> list[PieceKey]:
        """The pieces that depend on the units, and do not have an entry for each weight."""
        if is_uniform(self._state.tx):
            return []
        # With one unit more, a piece that only happens to have the parameter's shape shows itself.
        wider = dict(self._shapes)
        for path, change in self._changes.items():
            shape = list(self._shapes[path])
            for axis, _ in change.moves:
                shape[axis] += 1
            wider[path] = tuple(shape)
        variants = [self._shapes, wider, self._new_shapes]
        try:
            states = list(map(self._piece_shapes, variants))
        except (TypeError, ValueError) as error:
            raise StructureError(
                f"an optimizer of '{next(iter(self._changes))}' has a transformation that holds arrays of "
                "the present sizes, so it cannot follow. Delete it, and build a new Optimizer after the edit."
            ) from error
        stuck = []
        for key in states[0]:
            found = [shapes.get(key) for shapes in states]
            owner = key[1]
            is_fixed = found.count(found[0]) == len(found)
            follows = owner is not None and found == [shapes[owner] for shapes in variants]
            if not (is_fixed or follows):
                stuck.append(key)
        return stuck

    def _piece_shapes(self, shapes: Mapping[str, Shape]) -> dict[PieceKey, Shape]:
        state = self._state
        dtypes = [dtype for _, dtype in state.signature.shapes]
        values = [
            jax.ShapeDtypeStruct(shapes[path], dtype) for path, dtype in zip(self._names, dtypes, strict=True)
        ]
        _, types = initial.described(state.tx, state.options, state.wide, self._names, values)
        return {key: kind.shape for key, kind in types.items() if key[0] not in own_slots.BY_NAME}

    def _remade(self, stuck: Sequence[PieceKey]) -> Pieces:
        """New pieces for those that cannot follow. Raises unless they are still as they started."""
        if not stuck:
            return {}
        present = dict(self._store.pieces())
        stuck = [key for key in stuck if present[key].shape != initial.DEFERRED]
        values = [variable.get_raw_value() for variable in self._variables]
        first = self._fresh(values)
        for slot, owner in stuck:
            if not np.array_equal(present[slot, owner], first[slot, owner]):  # type: ignore[arg-type]
                whose = f"of '{owner}'" if owner else "of all parameters together"
                raise StructureError(
                    f"the optimizer's state '{slot}' {whose} does not have an entry for each weight, so it "
                    "cannot follow the units. Call optimizer.reset(model) first, which starts it afresh, and "
                    f"any average too. Or reset only {list(self._changes)}, if the transformation allows."
                )
        for number, path in enumerate(self._names):
            if path in self._changes:
                values[number] = self._changes[path].value
        fresh = self._fresh(values)
        return {key: fresh[key] for key in stuck}

    def _fresh(self, values: list[jax.Array]) -> Pieces:
        state = self._state
        _, pieces = initial.fresh(state.tx, state.options, state.wide, self._names, values)
        return pieces

    def _anew(self, rows: Mapping[PieceKey, np.ndarray], remade: Pieces) -> Callable[[], None]:
        """Builds another store, for new pieces or new shapes."""
        state = self._state
        present = dict(self._store.pieces())
        placed = {}
        try:
            for (slot, path), piece in rows.items():
                parameter = self._changes[str(path)].value  # A new slot goes where that lies.
                placed[slot, path] = placed_like(piece, present.get((slot, path), parameter))
        except ValueError as error:
            raise StructureError(
                f"the optimizer's state for {list(self._changes)} is sharded in a way that does not divide "
                "the new size. Choose a size that the mesh divides."
            ) from error
        dtypes = [dtype for _, dtype in state.signature.shapes]
        shapes = tuple(
            (self._new_shapes[path], dtype) for path, dtype in zip(self._names, dtypes, strict=True)
        )
        signature = dataclasses.replace(state.signature, shapes=shapes)
        pieces: Pieces = {**present, **placed, **remade}
        return functools.partial(adopt, self._optimizer, state.with_pieces(pieces, signature=signature))


def _with_mean_of_old(piece: np.ndarray, moves: Sequence[Move]) -> np.ndarray:
    """Second moments for new units whose steps are not held, and would be too large with zeros."""
    for move in moves:
        piece = moved(piece, [move], piece.mean(move.axis, keepdims=True))
    return piece
