"""What a Python function can read and write outside itself."""

import dis
import functools
import sys
from collections.abc import Iterator
from types import CellType, CodeType, FunctionType
from typing import Any, NamedTuple

_MUTATORS = frozenset({"append", "extend", "insert", "add", "update", "pop", "setdefault", "clear"})
EMPTY = object()


class Footprint(NamedTuple):
    """The outside names that some code mentions."""

    reads: tuple[str, ...]  # global names
    rebinds: frozenset[str]  # global and nonlocal names that it assigns
    attributes: frozenset[str]
    mutates: bool  # whether it may change an object in place


@functools.lru_cache(maxsize=4096)
def footprint(code: CodeType) -> Footprint:
    """The footprint of `code` and of the functions defined in it."""
    reads, rebinds, attributes = set(), set(), set(code.co_names)
    mutates = not _MUTATORS.isdisjoint(code.co_names)
    for instruction in dis.get_instructions(code):
        name = instruction.opname
        if name == "LOAD_GLOBAL":
            reads.add(instruction.argval)
        elif name in ("STORE_GLOBAL", "STORE_DEREF"):
            rebinds.add(instruction.argval)
        elif name in ("STORE_ATTR", "STORE_SUBSCR", "STORE_SLICE"):
            mutates = True
    for inner in (footprint(const) for const in code.co_consts if isinstance(const, CodeType)):
        reads.update(inner.reads)
        rebinds.update(inner.rebinds)
        attributes.update(inner.attributes)
        mutates |= inner.mutates
    outside = frozenset(rebinds.difference(code.co_cellvars))
    return Footprint(tuple(sorted(reads)), outside, frozenset(attributes), mutates)


@functools.cache
def is_library(module: str | None) -> bool:
    """Whether a module is installed code, whose globals are taken to be constant."""
    top = (module or "").partition(".")[0]
    if top == "__main__":
        return False
    if top == "layerseq" or top in sys.stdlib_module_names:
        return True
    file = getattr(sys.modules.get(top), "__file__", None) or ""
    return "site-packages" in file or "dist-packages" in file


def is_library_function(function: FunctionType) -> bool:
    """Whether a function was written in installed code, whatever `functools.wraps` says."""
    return is_library(function.__globals__.get("__name__"))


def content(cell: CellType) -> Any:
    """What a closure cell holds, or `EMPTY`."""
    try:
        return cell.cell_contents
    except ValueError:
        return EMPTY


def cells(function: FunctionType) -> dict[str, CellType]:
    """A function's closure cells by name."""
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def methods(cls: type) -> Iterator[tuple[str, FunctionType]]:
    """The functions that the user's own code defines on a class and its bases."""
    for base in cls.__mro__:
        if not is_library(base.__module__):
            for name, member in vars(base).items():
                function = getattr(member, "__func__", None) or getattr(member, "fget", member)
                if isinstance(function, FunctionType) and not is_library_function(function):
                    yield name, function


@functools.lru_cache(maxsize=1024)
def mutates_itself(cls: type) -> bool:
    """Whether a method of `cls`, other than its constructor, may change an object in place."""
    return any(
        footprint(function.__code__).mutates
        for name, function in methods(cls)
        if name not in ("__init__", "__post_init__")
    )


@functools.lru_cache(maxsize=1024)
def written_by_call(cls: type) -> frozenset[str]:
    """The attributes that `__call__` assigns."""
    calls = [function for name, function in methods(cls) if name == "__call__"]
    return frozenset(i.argval for f in calls for i in dis.get_instructions(f) if i.opname == "STORE_ATTR")
