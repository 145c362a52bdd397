"""`Call`: a function and its arguments, taken apart."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from layerseq.arrays import Leaf, PyTree
from layerseq.graph.encoder import Encoder, Mode
from layerseq.graph.specs import Spec, decode


class Call(NamedTuple):
    """A call as arrays (`leaves`), objects with an identity (`roots`), and specs for all else."""

    arguments: Spec  # of the positional arguments and the keywords
    static: Spec  # of the function, and of the arguments whose numbers are not traced
    leaves: list[Leaf]
    roots: list[object]

    @classmethod
    def of(
        cls,
        function: Callable[..., Any],
        args: PyTree,
        kwargs: PyTree = None,
        static: Mapping[int | str, object] | None = None,
    ) -> "Call":
        """`static` has the arguments whose numbers are not traced, by position or name."""
        encoder = Encoder()
        arguments = encoder.encode((args, kwargs), Mode.TREE)
        fixed = encoder.encode((function, static), Mode.STATIC)
        return cls(arguments, fixed, encoder.leaves, [*encoder.nodes, *encoder.modules.values()])

    @property
    def name(self) -> str:
        """The name of the function."""
        function, _ = decode(self.static, iter(()), self.roots)
        if isinstance(function, functools.partial):
            function = function.func
        return getattr(function, "__name__", "function")

    def __call__(self, leaves: Sequence[Leaf]) -> Any:
        """Calls the function, with these arrays in place of the call's own."""
        positional, keywords = decode(self.arguments, iter(leaves), self.roots)
        function, static = decode(self.static, iter(()), self.roots)
        args = list(positional)
        kwargs = keywords or {}
        for place, value in (static or {}).items():
            if isinstance(place, int):
                args[place] = value
            else:
                kwargs[place] = value
        return function(*args, **kwargs)
