"""Whom a trace belongs to.

Code can read what nobody can watch: a file, `wandb.config`, a patched library. A new function or model is
then expected to read it anew, so a like one's trace must not serve it.
"""

import dataclasses
import functools
import types

from flax import nnx

from layerseq import paths
from layerseq.compiler.graph.graph import Graph
from layerseq.compiler.graph.specs import nodes_in
from layerseq.upstream import functions


def owners_in(graph: Graph) -> list[int]:
    """The nodes that are modules, the user's functions, or the user's objects that a call is made on."""
    roots = set(nodes_in([graph.root]))
    return [
        number
        for number, node in enumerate(graph.nodes)
        if _is_owner(node, number in roots) and type(node).__weakrefoffset__
    ]


def _is_owner(node: object, is_root: bool) -> bool:
    cls = type(node)
    if issubclass(cls, nnx.Module):
        # A slice is a new container of the same layers. A subclass has code of its own.
        return not issubclass(cls, paths.Container) or functions.is_watched(cls)
    if issubclass(cls, nnx.Variable | nnx.Pytree | type):
        return False
    if type(node) is types.FunctionType:
        return functions.is_watched(node)
    if type(node) is functools.partial:
        return type(node.func) is types.FunctionType and functions.is_watched(node.func)
    if callable(node) or (is_root and not dataclasses.is_dataclass(cls)):
        return functions.is_watched(cls)
    return False
