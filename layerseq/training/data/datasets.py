"""The datasets of Hugging Face and PyTorch, whose items are examples and not batches."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from layerseq.errors import BadTypeError, BadValueError
from layerseq.training.data import conversion
from layerseq.upstream.packages import is_a, package_of


@dataclasses.dataclass(frozen=True)
class Transformed:
    """A Hugging Face Dataset with a transform, which is to run for each batch."""

    dataset: Any

    def batch(self, rows: np.ndarray, name: str) -> tuple[dict[str, Any]]:
        """The arguments of the loss for these examples."""
        columns = self.dataset[rows.tolist()]
        return ({label: _numbers(column, label, name) for label, column in columns.items()},)


def arrays_of(data: Any, name: str) -> Any:
    """The arrays of a dataset, as a tuple, a dict or a `Transformed`. Any other data stays as it is."""
    if is_a(data, "datasets", "DatasetDict", "IterableDatasetDict"):
        raise BadTypeError(
            f"{name} is a {type(data).__name__} with the splits {list(data)}. "
            f"Pass one of them, as in {name}[{next(iter(data), 'train')!r}]."
        )
    if is_a(data, "datasets", "IterableDataset"):
        raise BadTypeError(
            f"{name} is a Hugging Face IterableDataset, whose items are single examples. Pass "
            f"{name}.iter(batch_size=32), or iter({name}) if its items are batches already. "
            "Either serves for one pass; a DataLoader or a list of the batches serves for several."
        )
    if is_a(data, "datasets", "Dataset"):
        return _columns_of(data, name)
    if is_a(data, "torch", "Dataset") and not is_a(data, "torch", "IterableDataset"):
        # A subclass may transform each example as it is read.
        if is_a(data, "torch", "TensorDataset") and package_of(data.__getitem__.__module__) == "torch":
            return tuple(data.tensors)
        raise BadTypeError(
            f"{name} is a PyTorch {type(data).__name__}, whose items are single examples. Pass its arrays, "
            f"or give fit and evaluate torch.utils.data.DataLoader({name}, batch_size=32)."
        )
    return data


def _columns_of(dataset: Any, name: str) -> dict[str, Any] | Transformed:
    if not len(dataset):
        raise BadValueError(f"{name} is empty: it has no examples.")
    form = dataset.format
    if form["type"] == "custom":
        return Transformed(dataset)
    labels = form["columns"]
    if labels is None or form["output_all_columns"]:
        labels = dataset.column_names
    return {label: _numbers(_read(dataset, label), label, name) for label in labels}


def _read(dataset: Any, label: str) -> Any:
    form = dataset.format
    # Without a dtype, the NumPy format would make all floats 32 bits wide, and all integers 64.
    dtype = form["format_kwargs"].get("dtype") if form["type"] in ("numpy", "jax") else None
    return dataset.with_format("numpy", columns=[label], dtype=dtype)[:][label]


def _numbers(column: Any, label: str, name: str) -> Any:
    if isinstance(column, Mapping):
        return {key: _numbers(item, f"{label}.{key}", name) for key, item in column.items()}
    if isinstance(column, list | np.ndarray):
        try:
            column = np.asarray(column)
        except ValueError:  # Its rows have unequal lengths.
            column = np.empty(0, object)
        if column.dtype.kind in "OSUMm":
            fault = "text" if column.dtype.kind in "SU" else "rows of unequal lengths, or other than numbers"
            raise BadTypeError(
                f"the column {label!r} of {name} has {fault}. Encode it as numbers of one shape with "
                f"{name}.map(...), or keep only the columns that you need with {name}.select_columns([...])."
            )
    return conversion.as_array(column, f"the column {label!r} of {name}")
