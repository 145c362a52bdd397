"""Refuses an object whose class has gained an attribute since the save.

Loading calls no constructor, so such an object would lack the attribute, and fail later or silently use a
default. A file therefore lists the attributes that each constructor's bytecode assigns, and the same list is
made at the load. An unchanged class gives the same list, whichever of its branches run.
"""

import ast
import dataclasses
import dis
import inspect
import textwrap
import types
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from layerseq.errors import CheckpointError
from layerseq.upstream import functions


def assigned_by(cls: Any) -> list[str]:
    """The attributes that the constructor of a user's class may set."""
    if not isinstance(cls, type) or functions.is_framework(cls):
        return []
    names = _fields(cls)
    for constructor in _constructors(cls):
        names |= _stored_by(constructor)
    return sorted(names)


def require_not_grown(cls: type, saved: Collection[str], assigned_then: Collection[str] | None) -> None:
    """Raises if an object with the attributes `saved` lacks one that its class has gained.

    `assigned_then` is what `assigned_by` gave at the save, or None if the file does not tell.
    """
    lacking = set(assigned_by(cls)).difference(saved, assigned_then or ())
    # A property keeps its value under another name.
    lacking = {name for name in lacking if not isinstance(inspect.getattr_static(cls, name, None), property)}
    if not lacking:
        return
    possible, certain = _fields(cls), _fields(cls)
    for constructor in _constructors(cls):
        stores = _stores_to_self(constructor)
        possible |= stores.possible
        certain |= stores.certain
    if assigned_then is None:
        # It may be one that only some objects get. Without a default, using it raises by itself.
        gained = {name for name in lacking & certain if hasattr(cls, name)}
    else:
        gained = lacking & possible
    if gained:
        raise CheckpointError(
            f"{cls.__name__} now has the attribute '{min(gained)}', which the saved object lacks, and "
            "loading calls no constructor. Build the model, and take the weights with "
            "ls.assign(model, path). Add strict=False if the model has gained weights too."
        )


def slots_of(cls: type) -> dict[str, types.MemberDescriptorType]:
    """What reads and writes each of the `__slots__` of a class. None of them runs the class's own code."""
    bases = [base for base in reversed(cls.__mro__) if "__slots__" in vars(base)]
    members = {name: member for base in bases for name, member in vars(base).items()}
    return {name: member for name, member in members.items() if type(member) is types.MemberDescriptorType}


def _fields(cls: type) -> set[str]:
    if not dataclasses.is_dataclass(cls):
        return set()
    return {field.name for field in dataclasses.fields(cls)}


def _constructors(cls: type) -> list[types.FunctionType]:
    found = [vars(base).get("__init__") for base in cls.__mro__ if not functions.is_framework(base)]
    return [constructor for constructor in found if isinstance(constructor, types.FunctionType)]


def _stored_by(function: types.FunctionType) -> set[str]:
    """The attribute names that a function stores to, on any object. This needs no source."""
    return {step.argval for step in dis.get_instructions(function) if step.opname == "STORE_ATTR"}


class _Stores(NamedTuple):
    possible: set[str]
    certain: set[str]  # outside any branch


def _stores_to_self(constructor: types.FunctionType) -> _Stores:
    """Narrows the names that a constructor stores to by its source, if it has any."""
    stored = _stored_by(constructor)
    try:
        definition = ast.parse(textwrap.dedent(inspect.getsource(constructor.__code__))).body[0]
    except (OSError, SyntaxError, IndexError):
        return _Stores(stored, set())
    if not isinstance(definition, ast.FunctionDef) or not constructor.__code__.co_argcount:
        return _Stores(stored, set())
    receiver = constructor.__code__.co_varnames[0]
    own, foreign = _targets(definition.body, receiver)
    unconditional = [line for line in definition.body if isinstance(line, ast.Assign | ast.AnnAssign)]
    certain, _ = _targets(unconditional, receiver)
    return _Stores(stored - (foreign - own), stored & certain)


def _targets(statements: Iterable[ast.stmt], receiver: str) -> tuple[set[str], set[str]]:
    """The attributes that these statements set on the variable `receiver`, and those on other objects."""
    own: set[str] = set()
    foreign: set[str] = set()
    for node in (node for statement in statements for node in ast.walk(statement)):
        if not isinstance(node, ast.Attribute) or not isinstance(node.ctx, ast.Store):
            continue
        if isinstance(node.value, ast.Name) and node.value.id == receiver:
            own.add(node.attr)
        else:
            foreign.add(node.attr)
    return own, foreign
