"""The flat dict of arrays in which a step's metrics leave the program. Some of its names say more."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from layerseq.arrays import describe, is_array_type
from layerseq.errors import BadTypeError, BadValueError
from layerseq.training.step.weighted_mean import Mean

Metrics = dict[str, jax.Array]

# No user's metric begins with "val_", so these cannot clash with one.
# An empty metric of a step that trains no parameter. As a result, it stays with a trace that is used again.
IDLE = "val_: idle"
_WEIGHT_OF = "val_: weight of "
# A vector with an entry for each of several names. One output for each layer would make the program grow.
_VECTOR_OF = "val_: vector of "
_BETWEEN_NAMES = "\0"


class NamedNumbers(Mapping[str, jax.Array]):
    """Named numbers that lie in one vector."""

    def __init__(self, names: Sequence[str], vector: jax.Array):
        self._positions = {name: position for position, name in enumerate(names)}
        self.vector = vector

    def __getitem__(self, name: str) -> jax.Array:
        return self.vector[self._positions[name]]

    def __iter__(self) -> Iterator[str]:
        return iter(self._positions)

    def __len__(self) -> int:
        return len(self._positions)


def flattened(nested: Mapping[Any, Any], taken: Metrics) -> Metrics:
    """`taken` and these metrics, with slashes between the keys of nested dicts."""
    flat = dict(taken)
    names = set(names_in(taken))
    for name, value in _entries(nested, ""):
        own = [_joined(name, key) for key in value] if isinstance(value, NamedNumbers) else [name]
        for each in own:
            _require_free(each, names)
            names.add(each)
        if isinstance(value, NamedNumbers):
            flat[_VECTOR_OF + _BETWEEN_NAMES.join(own)] = value.vector
        else:
            flat.update(entries_for(name, value))
    return flat


def entries_for(name: str, value: Any) -> Metrics:
    """The entry of one metric, and that of its weight if it is a Mean."""
    if isinstance(value, Mean):
        return {name: value.value, _WEIGHT_OF + name: value.weight}
    if not is_array_type(type(value)):
        raise BadTypeError(f"the metric '{name}' must be a number or an array, got {describe(value)}.")
    return {name: value}


def _entries(nested: Mapping[Any, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    if isinstance(nested, NamedNumbers):
        if nested:
            yield prefix, nested
        return
    for key, value in nested.items():
        if not isinstance(key, str) and not (prefix and isinstance(key, int)):
            raise BadValueError(f"a metric cannot be called {key!r}: its name must be a string.")
        if isinstance(value, Mapping):
            yield from _entries(value, _joined(prefix, str(key)))
        else:
            yield _joined(prefix, str(key)), value


def _joined(prefix: str, key: str) -> str:
    return "/".join(filter(None, (prefix, key)))


def _require_free(name: str, names: set[str]) -> None:
    if name == "loss" or name.startswith("val_"):
        raise BadValueError(
            f"a metric cannot be called {name!r}: 'loss' and 'val_...' are the history's own."
        )
    if name in names:
        raise BadValueError(f"two metrics are called {name!r}. Rename one, in the loss or in watch.")


def loggable(metrics: Metrics) -> Metrics:
    """Each value as a new array, so that each is one output of the program. The loss comes first."""
    result = {}
    for name in ("loss", *sorted(metrics.keys() - {"loss"})):
        array = jnp.copy(jnp.asarray(metrics[name]))
        is_narrow = jnp.issubdtype(array.dtype, jnp.floating) and array.dtype.itemsize < 4
        result[name] = array.astype(jnp.float32 if is_narrow else array.dtype)
    return result


def names_in(metrics: Mapping[str, object] | Sequence[str]) -> Iterator[str]:
    """The names that the history gets from these entries."""
    for name in metrics:
        if name.startswith(_VECTOR_OF):
            yield from name.removeprefix(_VECTOR_OF).split(_BETWEEN_NAMES)
        elif name != IDLE and not name.startswith(_WEIGHT_OF):
            yield name


def by_name(results: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The results of some steps, each with a row for each step, under the history's names."""
    named: dict[str, np.ndarray] = {}
    for entry, rows in results.items():
        columns = rows.T if entry.startswith(_VECTOR_OF) else [rows]
        named.update(zip(names_in([entry]), columns, strict=False))  # A weight, or IDLE, has no name.
    return named


def weight_of(name: str, results: Mapping[str, Any]) -> Any:
    """The weight of a metric that is a Mean, or None."""
    return results.get(_WEIGHT_OF + name)


class BatchWeights:
    """Tells how many examples each batch has."""

    def __init__(self, name: str):
        self._name = name
        self._seen_lengths: set[tuple[int, ...]] = set()

    def of(self, lengths: tuple[int, ...]) -> int:
        """The weight of a batch whose arrays and lists have these lengths."""
        self._seen_lengths.add(lengths)
        # If all batches have the same lengths, they weigh the same whichever length counts.
        unclear = [seen for seen in self._seen_lengths if len(set(seen)) > 1]
        if unclear and len(self._seen_lengths) > 1:
            raise BadValueError(
                f"the batches of {self._name} differ in size, and one has arrays of the lengths "
                f"{list(unclear[0])}, so it is unclear how many examples it holds. Give every array one row "
                "per example, and let the loss close over what all examples share."
            )
        return max((*lengths, 1))


class Means:
    """The mean of each metric over batches, in float64. Examples count alike, or as a `Mean` weighs them."""

    def __init__(self) -> None:
        self._sums: dict[str, tuple[Any, float]] = {}

    def add(self, metrics: Mapping[str, np.ndarray], examples: int) -> None:
        """Adds batches that each have so many examples. Each metric has a row for each."""
        for name, values in by_name(metrics).items():
            total, count = self._sums.get(name, (0, 0))
            wide = values.astype(np.result_type(values.dtype, np.float64))
            weights = weight_of(name, metrics)
            if weights is None:
                self._sums[name] = total + examples * wide.sum(0), count + examples * len(values)
            else:
                self._sums[name] = total + wide @ weights, count + weights.sum(dtype=np.float64)

    def result(self) -> dict[str, Any]:
        """The mean of each metric, over the batches that gave it. That of no weight at all is NaN."""
        return {name: total / (count or np.nan) for name, (total, count) in self._sums.items()}
