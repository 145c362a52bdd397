"""What `assign` did not set, as a report and as the message of an error."""

from collections.abc import Callable
from typing import NamedTuple

from layerseq import paths
from layerseq.addressing.offered import SourceLayout
from layerseq.addressing.settable import Target
from layerseq.arrays import describe
from layerseq.checkpoint.weights import Offer

_SHOWN = 3


class Report(NamedTuple):
    """What `assign` did not set, as sorted lists of paths."""

    missing: list[str]  # the model has them, and the source does not
    unexpected: list[str]  # the source has them, and the model does not
    mismatched: list[str]  # both have them, with another shape or kind of number


def complaint(
    report: Report,
    targets: dict[str, Target],
    offers: dict[str, Offer],
    has_taken: bool,
    layout: SourceLayout,
) -> str:
    """Says how the source and the model differ, and the way on."""

    def contrast(path: str) -> str:
        there = "there" if layout is None else "there, with its axes in Flax's order"
        return (
            f"'{path}' is {describe(offers[path])} {there}, and {describe(targets[path].value)} in the model"
        )

    advice = advice_on_layout(report.unexpected, layout)
    if not has_taken:
        advice += _advice_on_under(report.unexpected, targets)
    faults = ["the source does not fit the model:" if has_taken else "nothing in the source fits the model:"]
    if report.missing:
        faults.append(f"it lacks {_listed(report.missing)}.")
    if report.missing and layout is None and not any(targets[path].is_parameter for path in report.missing):
        faults.append(
            "Running statistics and other state belong to a model as its parameters do: pass the other "
            "module itself, or ls.parameters(other, (nnx.Param, nnx.BatchStat))."
        )
    if report.unexpected:
        hint = advice or paths.suggestion(report.unexpected[0], targets)
        faults.append(f"The model has no {_listed(report.unexpected)}.{hint}")
    if report.mismatched:
        faults.append(f"{_listed(report.mismatched, contrast)}.")
    if has_taken and not advice:
        faults.append("To take what fits, pass strict=False, and read the report that it returns.")
    return " ".join(faults)


def advice_on_layout(names: list[str], layout: SourceLayout) -> str:
    """A sentence, with a space before it, if these names look like PyTorch's."""
    if layout is None and any("." in name or name == "weight" for name in names):
        return ' If these are PyTorch\'s names, pass layout="torch".'
    return ""


def _advice_on_under(names: list[str], targets: dict[str, Target]) -> str:
    """A sentence, with a space before it, if the model's layers seem to lie one level down in the source."""
    own = {path.partition("/")[0] for path in targets}
    for name in names:
        first, _, rest = name.partition("/")
        if first not in own and rest.partition("/")[0] in own:
            return f" If the model's layers lie under '{first}' there, add that to under=."
    return ""


def _listed(names: list[str], show: Callable[[str], str] = repr) -> str:
    text = ", ".join(map(show, names[:_SHOWN]))
    if len(names) > _SHOWN:
        text += f" and {len(names) - _SHOWN} more"
    return text
