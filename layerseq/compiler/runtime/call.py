"""`Call`: a function and its arguments, taken apart."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from layerseq.arrays import Leaf, PyTree
from layerseq.compiler.graph.batches import ArgumentEncoder, call_and_note_writes
from layerseq.compiler.graph.encoder import Mode
from layerseq.compiler.graph.specs import Spec, decode


class Call(NamedTuple):
    """A call as arrays (`leaves`), objects with an identity (`roots`), and specs for all else."""

    arguments: Spec  # of the positional arguments and the keywords
    static: Spec  # of the function, and of the arguments whose numbers are not traced
    leaves: list[Leaf]
    roots: list[object]
    argument_roots: int  # how many of the first roots are from traced arguments
    batches: list[object]  # the plain objects among the arguments, of which the function gets copies
    notes_writes: bool = False  # whether its result tells of writes to those, for `apply_writes`

    @classmethod
    def of(
        cls,
        function: Callable[..., Any],
        args: PyTree,
        kwargs: PyTree = None,
        static: Mapping[int | str, object] | None = None,
        opens_batches: bool = True,
    ) -> "Call":
        """`static` has the arguments whose numbers are not traced, by position or name."""
        encoder = ArgumentEncoder(opens_batches)
        arguments = encoder.encode((args, kwargs), Mode.TREE)
        count = len(encoder.nodes)
        fixed = encoder.encode((function, static), Mode.STATIC)
        return cls(arguments, fixed, encoder.leaves, encoder.nodes, count, encoder.batches)

    @property
    def name(self) -> str:
        """The name of the function."""
        function, _ = decode(self.static, iter(()), self.roots)
        if isinstance(function, functools.partial):
            function = function.func
        return getattr(function, "__name__", "function")

    def __call__(self, leaves: Sequence[Leaf]) -> Any:
        """Calls the function, with these arrays in place of the call's own."""
        traced = positional, keywords = decode(self.arguments, iter(leaves), self.roots)
        function, static = decode(self.static, iter(()), self.roots)
        args = list(positional)
        kwargs = dict(keywords or {})
        for place, value in (static or {}).items():
            if isinstance(place, int):
                args[place] = value
            else:
                kwargs[place] = value
        if self.notes_writes:
            return call_and_note_writes(function, args, kwargs, traced)
        return function(*args, **kwargs)
