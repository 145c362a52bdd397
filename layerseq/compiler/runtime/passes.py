"""The passes that make a traced step quicker. None changes its results, so any of them may be left out.

A pass binds as it is each equation that it does not know. If it raises all the same, the step goes without
it, and its caller warns once.
"""

from collections.abc import Callable
from typing import TypeVar

Result = TypeVar("Result")


def attempt(purpose: str, action: Callable[[], Result], failures: list[str]) -> Result | None:
    """`action()`, or None if that raises. Then `failures` gets a line that says what was left out and why."""
    try:
        return action()
    except Exception as error:  # Another library's primitive may raise anything.
        failures.append(failure_to(purpose, error))
        return None


def failure_to(purpose: str, error: Exception) -> str:
    """Words for a pass that raised. The error itself would keep its whole trace alive."""
    first_line = str(error).strip().partition("\n")[0]
    return f"{purpose} ({type(error).__name__}: {first_line})"
