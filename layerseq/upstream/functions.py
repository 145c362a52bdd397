"""What a Python function refers to, and whose code it is."""

import dis
import functools
from collections.abc import Iterable, Iterator
from types import CellType, CodeType, FunctionType
from typing import Any, NamedTuple

from layerseq.upstream.packages import is_framework_module, is_library_module


class _Missing:
    def __repr__(self) -> str:
        return "missing"


# Stands for an empty cell, an empty slot or an undefined global.
MISSING = _Missing()


def _module_of(code: type | FunctionType) -> tuple[object, str | None]:
    """The name and, if known, the file of the module that has this code, whatever `functools.wraps` says."""
    if isinstance(code, FunctionType):
        return code.__globals__.get("__name__"), code.__globals__.get("__file__")
    return code.__module__, None


def is_framework(code: type | FunctionType) -> bool:
    """Whether a class or a function is of the standard library or of a framework."""
    return is_framework_module(*_module_of(code))


def is_watched(code: type | FunctionType) -> bool:
    """Whether a class or a function is the user's, so that it and the globals that it names may change."""
    module = _module_of(code)
    return not (is_framework_module(*module) or is_library_module(*module))


class CodeNames(NamedTuple):
    """The names in some code and in the functions that it defines."""

    globals: tuple[str, ...]
    read: frozenset[str]  # globals, attributes, imports and strings
    written: frozenset[str]  # attributes
    imports: frozenset[str]  # as they are written, without leading dots


@functools.lru_cache(maxsize=4096)
def names_in(code: CodeType) -> CodeNames:
    """The names that `code` mentions."""
    named: set[str] = set()
    read = set(_strings_in(code.co_consts))
    written: set[str] = set()
    imports: set[str] = set()
    for instruction in dis.get_instructions(code):
        operation, name = instruction.opname, instruction.argval
        if operation == "MATCH_CLASS":  # A class pattern reads attributes by position.
            read.add("getattr")
        if instruction.opcode not in dis.hasname:
            continue
        if operation.endswith(("_GLOBAL", "LOAD_NAME")):
            named.add(name)
        if operation == "IMPORT_NAME":
            imports.add(name)
        if operation == "STORE_ATTR":
            written.add(name)
        else:
            read.update(name.split("."))
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            inner = names_in(constant)
            named.update(inner.globals)
            read |= inner.read
            written |= inner.written
            imports |= inner.imports
    return CodeNames(tuple(sorted(named)), frozenset(read), frozenset(written), frozenset(imports))


def strings_in(code: CodeType) -> set[str]:
    """The strings in some code and in the functions that it defines."""
    inner = [strings_in(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    return set(_strings_in(code.co_consts)).union(*inner)


def _strings_in(constants: Iterable[object]) -> Iterator[str]:
    for constant in constants:
        if isinstance(constant, str):
            yield constant
        elif isinstance(constant, tuple | frozenset):
            yield from _strings_in(constant)


def content(cell: CellType) -> Any:
    """What a closure cell holds, or `MISSING`."""
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def captured(function: FunctionType) -> dict[str, Any]:
    """What a function's closure holds, by name."""
    return dict(zip(function.__code__.co_freevars, map(content, function.__closure__ or ()), strict=True))
