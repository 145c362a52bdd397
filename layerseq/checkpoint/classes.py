"""Notices that a class of the user's has gained an attribute since its objects were saved."""

import dataclasses
import dis
import types
import warnings
from collections.abc import Collection
from typing import Any

from layerseq import functions


def assigned_by(cls: Any) -> list[str]:
    """The attributes that the constructor of a user's class may set."""
    if not isinstance(cls, type) or functions.is_framework(cls):
        return []
    names = {field.name for field in dataclasses.fields(cls)} if dataclasses.is_dataclass(cls) else set()
    for base in (base for base in cls.__mro__ if not functions.is_framework(base)):
        if isinstance(constructor := vars(base).get("__init__"), types.FunctionType):
            names.update(i.argval for i in dis.get_instructions(constructor) if i.opname == "STORE_ATTR")
    return sorted(names)


def warn_if_grown(cls: type, saved: Collection[str], assigned_then: Collection[str] | None) -> None:
    """Warns of attributes that a loaded object lacks.

    `assigned_then` has those that the constructor set at the save, or is None if they are unknown.
    """
    lacking = [name for name in assigned_by(cls) if name not in saved]
    # Without that record, an attribute may be one that only some objects get. A default would hide its lack.
    if new := [
        name
        for name in lacking
        if (hasattr(cls, name) if assigned_then is None else name not in assigned_then)
    ]:
        warnings.warn(
            f"{cls.__name__} now has the attribute '{new[0]}', which the saved object lacks, and loading "
            "calls no constructor. Build the model, and take the weights with ls.assign(model, path).",
            stacklevel=2,
        )
