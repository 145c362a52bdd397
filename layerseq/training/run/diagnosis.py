"""Takes a step that was not finite again, without compiling, to say where it went wrong."""

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx

from layerseq import paths
from layerseq.arrays import PyTree, spread_of
from layerseq.autodiff.structure import Parameters
from layerseq.compiler import Chunk, Graph, Loan
from layerseq.devices import through_host
from layerseq.errors import BadValueError
from layerseq.inspection import nonfinite
from layerseq.inspection.nonfinite import Location, is_finite
from layerseq.optim.optimizer import state_in
from layerseq.training.step.indices import bad_index
from layerseq.training.step.member import Member
from layerseq.training.step.steps import loss_of_step, validation_step
from layerseq.training.step.updates import train_step

Result = TypeVar("Result")

_SMALLER_STEPS = "Try a lower learning rate or gradient clipping."
_UNKNOWN = "Try a lower learning rate or gradient clipping, and check the data for NaN."


def diagnosis(member: Member) -> str:
    """Some sentences on the member's last step that was not finite. The member must be as it was before."""
    if member.diverged_on is None or jax.process_count() > 1:  # The other processes would not join in.
        return _UNKNOWN
    try:
        sentences = _on_one_device(member, *member.diverged_on, lambda batch: _sentences(member, batch))
        return " ".join(sentences) or _UNKNOWN
    except Exception as error:  # The user's code may fail uncompiled. That must not hide the divergence.
        return f"The search for its layer failed with {type(error).__name__}. {_UNKNOWN}"


def require_indices_in_range(name: str, member: Member, chunk: Chunk, number: int) -> None:
    """Raises if an index is why a batch has the loss NaN in eval mode. The member must be current."""

    def loss(batch: PyTree) -> jax.Array:
        step = validation_step(member.model, None, member.loss_fn, jnp.asarray(member.seed), position, batch)
        return step["loss"]

    def search(batch: PyTree) -> str | None:
        return bad_index(member.model, lambda: loss(batch))

    position, index = jnp.int32(chunk.first + number), None
    # The user's code may fail uncompiled. The NaN is the result then.
    with contextlib.suppress(Exception):
        index = _on_one_device(member, chunk, number, search)
    if index:
        raise BadValueError(f"the loss is NaN on batch {chunk.first + number} of {name}. {index}")


def _on_one_device(member: Member, chunk: Chunk, number: int, use: Callable[[PyTree], Result]) -> Result:
    """`use` of a batch. Outside its mesh, JAX cannot differentiate by an array with Explicit axes."""
    arrays = [through_host(array, jnp.asarray) for array in chunk.arrays_of(number)]
    graph = Graph((member.model, member.optimizer, member.loss_fn, member.own_step), skip_data=True)
    leaves = [through_host(leaf, jnp.asarray) if spread_of(leaf) else leaf for leaf in graph.leaves]  # type: ignore[arg-type]
    return Loan(graph, leaves).run(lambda: use(chunk.batch_with(arrays)))


def _sentences(member: Member, batch: PyTree) -> list[str]:
    if member.own_step is not None:  # Which losses it has, only the user knows.
        advice = _UNKNOWN if is_finite(batch) else "The batch itself has NaN or inf, so check the data."
        return [*_first_bad_update(member, batch), advice]
    model, optimizer = member.model, member.lead
    loss_of = loss_of_step(member.loss_fn, optimizer, jnp.asarray(member.seed))

    def use(model: Any, batch: PyTree) -> jax.Array:
        return loss_of(model, *batch)[0]

    loan = Loan(Graph((model, batch, use), skip_data=True))
    has_finite_loss = loan.run(lambda: is_finite(use(model, batch)))
    index = None if has_finite_loss else bad_index(model, lambda: use(model, batch))
    if index:
        return [index]
    update = _first_bad_update(member, batch)
    # With a finite loss, an infinite output does no harm, as that of a layer which masks.
    forward = None if has_finite_loss else nonfinite.in_forward_pass(use, model, batch, forgives=True)
    if forward:
        advice = (
            "If the loss was growing, try a lower learning rate or gradient clipping. Otherwise look there "
            "for a logarithm, a root or a division."
        )
        if not is_finite(batch):
            advice = "The batch itself has NaN or inf, so check the data."
        return [f"The first output that is not finite is that of {_named(forward)}.", *update, advice]
    backward = nonfinite.in_backward_pass(use, model, batch, optimizer.wrt, by_inputs=False)
    if backward:
        advice = "Look there for a root, a norm or a division at zero, also behind a `where`."
        if not is_finite(batch):
            advice = "The batch has NaN or inf. Replace them first, since they pass a mask on the way back."
        return [f"The gradient is first not finite in {_named(backward)}.", *update, advice]
    if update:
        return ["The outputs and the gradients are finite.", *update, _SMALLER_STEPS]
    return []


def _named(found: Location) -> str:
    if found.place is None:
        return "the loss function's own code"
    name = paths.name_of(found.place.layer)
    if not found.place.parts:
        return f"the model's own code ({name})"
    return f"layer '{paths.join(found.place.parts)}' ({name})"


def _first_bad_update(member: Member, batch: PyTree) -> list[str]:
    """A sentence on the first value that the step makes not finite, if there is one."""

    def values_after_the_step() -> dict[str, jax.Array]:
        train_step(
            *member.pair, member.loss_fn, jnp.asarray(member.seed), jnp.int32(0), batch, member.own_step
        )
        return _values(member)

    was_finite = {name: is_finite(value) for name, value in _values(member).items()}
    loan = Loan(Graph((*member.pair, member.loss_fn, member.own_step), skip_data=True))
    for name, value in loan.run(values_after_the_step).items():
        if was_finite.get(name, True) and not is_finite(value):
            return [f"The first update that is not finite is that of {name}."]
    return []


def _values(member: Member) -> dict[str, PyTree]:
    """The parameters, the model's other state and the optimizer's, each under its name in an error."""
    model = member.model
    found = Parameters(model, tuple(optimizer.wrt for optimizer in member.optimizers))
    values = {
        f"the parameter '{path}'": value
        for path, value in zip(found.structure.paths, found.values(), strict=True)
    }
    for parts, node in paths.walk(model):
        if isinstance(node, nnx.Variable) and paths.join(parts) not in found.structure.index:
            values[f"'{paths.join(parts)}'"] = node.get_raw_value()
    for number, optimizer in enumerate(member.optimizers):
        whose = f"optimizer {number}" if len(member.optimizers) > 1 else "the optimizer"
        for (slot, owner), piece in state_in(optimizer).store.pieces():
            values[f"{whose}'s '{slot}'" + (f" for '{owner}'" if owner else "")] = piece
    return values
