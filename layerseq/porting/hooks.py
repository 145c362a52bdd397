"""A port has no hooks. One may change how its module trains, at any step, so each is refused or ignored."""

import contextlib
from collections.abc import Iterator

from torch import nn

from layerseq.errors import BadValueError
from layerseq.porting import reference
from layerseq.upstream.torch import Hooks, global_hooks, module_hooks, parameter_hooks


def _hooks_in(module: nn.Module) -> Iterator[tuple[str, Hooks]]:
    """Each table of hooks that may act on the module, with the name of its owner."""
    for hooks in global_hooks():
        yield "torch.nn, for all modules,", hooks
    for path, layer in reference.by_path(module):
        place = reference.place_of(layer, path)
        for hooks in module_hooks(layer):
            yield place, hooks
        for name, parameter in layer.named_parameters(recurse=False):
            for hooks in parameter_hooks(parameter):
                yield f"the {name} of {place}", hooks


def require_none(module: nn.Module) -> None:
    """Raises an error that names the owner of a hook."""
    for owner, hooks in _hooks_in(module):
        if hooks:
            raise BadValueError(
                f"{owner} has a hook, and the port would run and train without it. If it only looks, pass "
                'hooks="ignore". Otherwise do the same in a layer, your loss or an Optax transformation.'
            )


@contextlib.contextmanager
def removed(module: nn.Module) -> Iterator[None]:
    """A context in which no hook acts on `module`."""
    with contextlib.ExitStack() as undo:
        for _, hooks in _hooks_in(module):
            undo.callback(hooks.update, dict(hooks))
            hooks.clear()
        yield
