"""Splits the arguments of a call into arrays, stateful objects and a static rest."""

from collections.abc import Sequence
from typing import Any

from layerseq.graph.encoder import Encoder, Mode
from layerseq.graph.specs import Spec, decode


class Arguments:
    """A call's arguments. Modules and Variables are listed in `roots`, not entered."""

    def __init__(self, dynamic: Any, static: Any = None):
        encoder = Encoder()
        self.spec = encoder.encode(dynamic, Mode.ARGUMENT), encoder.encode(static, Mode.CAPTURED)
        self.leaves, self.roots = encoder.leaves, encoder.nodes


def rebuild(spec: tuple[Spec, Spec], leaves: Sequence[Any], roots: Sequence[Any]) -> tuple[Any, Any]:
    """The dynamic and the static arguments, with these arrays and modules in them."""
    return decode(spec[0], iter(leaves), roots), decode(spec[1], iter(()), roots)
