"""What a transformation keeps in each slot. An edit must know, and only running it can tell."""

import weakref
from typing import NamedTuple

import numpy as np
import optax

from layerseq.optim import trials
from layerseq.optim.optimizer_state import OptimizerState
from layerseq.optim.own_slots import Average, Master
from layerseq.optim.settings import Signature
from layerseq.optim.slots import PieceKey, Skeleton, dissect
from layerseq.upstream.optax import is_uniform


class SlotRoles(NamedTuple):
    """What a transformation has been seen to keep in its slots."""

    starts: dict[str, float]  # those that start at one number everywhere
    weights: frozenset[str]  # those that start at the weights
    sizes: frozenset[str]  # those that measure how large gradients are, whatever their sign


_ROLES: weakref.WeakKeyDictionary[Skeleton, tuple[optax.GradientTransformation, SlotRoles]]
_ROLES = weakref.WeakKeyDictionary()


def copies_of_weights(state: OptimizerState) -> frozenset[str]:
    """The slots that hold a version of the weights, such as their average."""
    own = frozenset({Master.NAME, Average.NAME})
    return own if is_uniform(state.tx) else own | roles_of(state).weights


def roles_of(state: OptimizerState) -> SlotRoles:
    """Those of the optimizer's transformation."""
    known = _ROLES.get(state.skeleton)
    if known is None or known[0] is not state.tx:
        known = state.tx, _observe(state.tx, state.signature)
        _ROLES[state.skeleton] = known
    return known[1]


def _observe(tx: optax.GradientTransformation, signature: Signature) -> SlotRoles:
    """A size is what two steps change, and leave the same when all weights and gradients change sign."""

    def pieces_of(state: optax.OptState, shapes: trials.Shapes) -> dict[PieceKey, np.ndarray]:
        _, pieces = dissect(state, tuple(shapes), {})
        own = {(slot, path): piece for (slot, path), piece in pieces.items() if path is not None}
        return {key: np.asarray(piece) for key, piece in own.items() if np.shape(piece) == shapes[key[1]]}

    def after_two_steps(shapes: trials.Shapes, sign: float) -> dict[PieceKey, np.ndarray]:
        weights = trials.waves(shapes, sign, 0)
        state = tx.init(weights)
        for phase in (1, 2):
            gradients = trials.waves(shapes, sign, phase)
            _, state = tx.update(gradients, state, weights, **trials.extras(tx, gradients))
        return pieces_of(state, shapes)

    def trial(shapes: trials.Shapes) -> SlotRoles:
        weights = trials.waves(shapes, 1.0, 0)
        first = pieces_of(tx.init(weights), shapes)
        copied = {slot for (slot, path), piece in first.items() if np.array_equal(piece, weights[str(path)])}
        starts = {slot: piece.flat[0].item() for (slot, _), piece in first.items() if piece.size}
        try:
            plus, minus = after_two_steps(shapes, 1.0), after_two_steps(shapes, -1.0)
        except (TypeError, ValueError):  # It needs an argument that only the user has.
            plus = minus = first
        sizes = set()
        for (slot, path), start in first.items():
            piece = plus[slot, path]
            ignores_sign = np.allclose(piece, minus[slot, path], rtol=1e-3, atol=0)
            if ignores_sign and (piece != start).any():
                sizes.add(slot)
        return SlotRoles(starts, frozenset(copied), frozenset(sizes))

    return trials.on_small_parameters(trial, tx, signature)
