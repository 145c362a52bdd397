"""How a model is changed for the time of a validation or a prediction, inside the traced step."""

import contextlib
from collections.abc import Iterator, Mapping

from flax import nnx

from layerseq import paths
from layerseq.optim.averages import averages
from layerseq.optim.optimizer import Optimizer


@contextlib.contextmanager
def averaged(model: nnx.Module, optimizer: Optimizer | None) -> Iterator[None]:
    """Gives the model its averaged weights for the time of the block."""
    pairs = list(averages(optimizer, model)) if optimizer else []
    own = [(variable, variable.get_raw_value()) for variable, _ in pairs]
    for variable, average in pairs:
        variable.set_raw_value(average)
    yield  # After an exception, the loan restores everything.
    for variable, value in own:
        variable.set_raw_value(value)


@contextlib.contextmanager
def evaluating(model: nnx.Module) -> Iterator[None]:
    """Puts the model in eval mode for the time of the block, and drops what it sows there."""
    modules = [node for _, node in paths.walk(model) if isinstance(node, nnx.Module)]
    before = [dict(vars(module)) for module in modules]
    if isinstance(model, nnx.Module):
        model.eval()
    modes = [_replaced(old, vars(module)) for module, old in zip(modules, before, strict=True)]
    sown = [value for old in before for value in old.values() if isinstance(value, nnx.Intermediate)]
    sown_values = [variable.get_raw_value() for variable in sown]
    yield
    for variable, value in zip(sown, sown_values, strict=True):
        variable.set_raw_value(value)
    for module, old, mode in zip(modules, before, modes, strict=True):
        vars(module).update(mode)
        for name in vars(module).keys() - old.keys():
            if isinstance(vars(module)[name], nnx.Intermediate):
                delattr(module, name)


def _replaced(old: Mapping[str, object], new: Mapping[str, object]) -> dict[str, object]:
    """The old values of the attributes that have another one now."""
    return {name: value for name, value in old.items() if new.get(name, value) is not value}
