"""How a model is changed for the time of a validation or a prediction, inside the traced step."""

import contextlib
from collections.abc import Iterator, Mapping

from flax import nnx

from layerseq import paths
from layerseq.containers.modes import set_eval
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
    nodes = [node for _, node in paths.walk(model)]
    modules = [node for node in nodes if isinstance(node, nnx.Pytree)]
    variables = [node for node in nodes if isinstance(node, nnx.Variable)]
    before = [dict(vars(module)) for module in modules]
    values = [variable.get_raw_value() for variable in variables]

    set_eval(model)

    # A layer may keep its mode in any attribute, or in a Variable.
    modes = [_replaced(old, vars(module)) for module, old in zip(modules, before, strict=True)]
    added = [vars(module).keys() - old.keys() for module, old in zip(modules, before, strict=True)]
    restored = [
        (variable, value)
        for variable, value in zip(variables, values, strict=True)
        if isinstance(variable, nnx.Intermediate) or variable.get_raw_value() is not value
    ]
    yield
    for variable, value in restored:
        variable.set_raw_value(value)
    for module, old, mode, new in zip(modules, before, modes, added, strict=True):
        vars(module).update(mode)
        for name in vars(module).keys() - old.keys():
            if name in new or isinstance(vars(module)[name], nnx.Intermediate):
                delattr(module, name)


def _replaced(old: Mapping[str, object], new: Mapping[str, object]) -> dict[str, object]:
    """The old values of the attributes that have another one now."""
    return {name: value for name, value in old.items() if new.get(name, value) is not value}
