"""Refuses a run that would train nothing, or not as it was meant to."""

from collections.abc import Iterator, Sequence

from flax import nnx

from layerseq import paths
from layerseq.autodiff.structure import Parameters, is_frozen
from layerseq.compiler import Chunk, Loop, Placement
from layerseq.containers.modes import is_evaluating, set_mode
from layerseq.containers.sequential import Sequential
from layerseq.errors import BadValueError, UsageError
from layerseq.optim.optimizer import state_in
from layerseq.training.data.chunks import Source
from layerseq.training.data.iterables import Batches
from layerseq.training.run.identity import loss_trace
from layerseq.training.step.member import Member
from layerseq.training.step.metrics import idle_in
from layerseq.training.step.updates import train_step


def _parameters_of(member: Member) -> Sequence[nnx.Variable]:
    """The optimizers' parameters, frozen or not."""
    links = [state_in(optimizer).link for optimizer in member.optimizers]
    return [variable for link in links if link for variable in link.variables]


def _trained_by(member: Member) -> set[int]:
    """The ids of the parameters that the optimizer may move."""
    return {id(variable) for variable in _parameters_of(member) if not is_frozen(variable)}


def require_parameters(member: Member) -> None:
    """Raises if the optimizer has no parameter that is not frozen."""
    if _trained_by(member):
        return
    if _parameters_of(member):
        raise UsageError(
            "every parameter that the optimizer has is frozen, so nothing would train. "
            "Call ls.unfreeze on the layers that should, or use ls.evaluate to get only the loss."
        )
    raise UsageError(
        "the optimizer has no parameters, so nothing would train. Keep weights in nnx.Param, and check the "
        "optimizer's wrt."
    )


class ModeCheck:
    """Refuses a model that is wholly in eval mode, if `train()` would change what its loss computes.

    A callback may leave it so, hence the check after each pause. Remembering one layer spares those a walk.
    """

    def __init__(self, member: Member, placement: Placement):
        self._member = member
        self._placement = placement
        self._training_layer: nnx.Pytree | None = None  # a layer that was last seen in train mode
        self._is_modeless = False

    def require_training(self, chunk: Chunk) -> None:
        """Raises if some layer that belongs to what trains is in eval mode, and none is in train mode."""
        if self._is_modeless or is_evaluating(self._training_layer) is False:
            return
        walk = paths.walk(self._member.model)
        nodes = {parts: node for parts, node in walk if isinstance(node, nnx.Pytree)}
        modes = {parts: is_evaluating(node) for parts, node in nodes.items()}
        self._is_modeless = all(mode is None for mode in modes.values())
        self._training_layer = next((nodes[parts] for parts, mode in modes.items() if mode is False), None)
        if self._training_layer is not None:
            return
        trained = _trained_by(self._member)
        in_eval_mode = [parts for parts, mode in modes.items() if mode]
        for parts in in_eval_mode:
            # A part that does not train is often put in eval mode on purpose.
            if not trained.isdisjoint(map(id, _nearest_parameters(nodes, parts))):
                self._is_modeless = self._is_same_in_train_mode(chunk)
                if self._is_modeless:
                    return
                raise UsageError(
                    f"the model is in eval mode, so '{paths.join(parts)}' ({paths.name_of(nodes[parts])}) "
                    "would not act as in training. Call model.train(), also after model.eval() in a "
                    "callback, or pass allow_eval=True to train it as it is."
                )

    def _is_same_in_train_mode(self, chunk: Chunk) -> bool:
        """So it is if the loss sets the mode itself, with a keyword such as `train=True`."""
        member = self._member
        as_it_is = loss_trace(member, chunk, self._placement)
        try:
            in_training = loss_trace(member, chunk, self._placement, lambda: set_mode(member.model, False))
        except Exception:  # The model may fail in any way there, as for lack of a key. Then the modes differ.
            return False
        return as_it_is.difference(in_training) is None


def _nearest_parameters(nodes: dict[paths.Parts, nnx.Pytree], parts: paths.Parts) -> list[nnx.Variable]:
    """The floating Variables of a layer; else of the last before it in its list; else of what is around."""
    for length in range(len(parts), -1, -1):
        nearest = [nodes.get(parts[:length])]
        around = nodes.get(parts[: length - 1]) if length else None
        if isinstance(around, Sequential) and parts[length - 1] in paths.labels_of(around):
            nearest += reversed(list(around)[: paths.labels_of(around).index(parts[length - 1])])
        for layer in nearest:
            if isinstance(layer, nnx.Pytree):
                variables = Parameters(layer, nnx.Not(nnx.Intermediate)).variables
                if variables:
                    return variables
    return []


def require_update(member: Member, batches: int, to_come: int) -> None:
    """Raises if the optimizer has still made no update after a run of `batches`, of which some are `to_come`.

    Once it has made one, a short call is part of a longer training, and its gradients wait for the next.
    """
    if member.own_step is not None:  # It may update any number of times.
        return
    optimizer = member.lead
    if batches and state_in(optimizer).updates_made + to_come < optimizer.accumulate:
        raise BadValueError(
            f"the run has {batches} batches, but accumulate={optimizer.accumulate}, so no update is applied "
            "and nothing trains. Train for longer, or use a smaller accumulate or batch_size."
        )


def require_use(loop: Loop[Member], source: Source, first: Chunk) -> None:
    """Raises if no batch of the data makes the loss use a parameter that trains."""
    if isinstance(source, Batches) and not source.is_indexed:
        return  # A later batch of a stream may. `TrainingRun` sees to that at its first pause.
    idle = set(range(len(loop.members[0].optimizers)))
    for chunk in _all_batches(source, first):
        idle &= idle_in(loop.outputs_of(train_step, chunk))
        if not idle:
            return
    raise idle_error(loop.members[0], min(idle))


def _all_batches(source: Source, first: Chunk) -> Iterator[Chunk]:
    yield first
    if isinstance(source, Batches):
        yield from source.batches()


def idle_error(member: Member, number: int) -> BadValueError:
    """The error for a step that trains nothing with the optimizer of this number."""
    if member.own_step is not None:
        whose = f"optimizer {number}" if len(member.optimizers) > 1 else "the optimizer"
        return BadValueError(
            f"train_step changes no parameter of {whose}, so those would never train. It must differentiate "
            "the model that it is given, and call update or ls.move. jax.lax.cond and JAX's loops work on "
            "copies: use nnx.cond or nnx.scan. To leave a part alone, freeze it."
        )
    return BadValueError(
        "the loss uses none of the parameters that the optimizer trains, so nothing would. It must call the "
        "model that it is given as its first argument, and some layer on its way must not be frozen."
    )
