"""How a step's metrics leave the compiled program, and how they are averaged over batches.

A compiled loop gives back one flat dict of arrays. Whatever else the run must learn from a step, such as the
weight of a `Mean`, travels in that dict under a reserved key. Only `_Key` spells and parses those keys.
"""

import enum
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from layerseq.arrays import describe, is_array_type
from layerseq.autodiff.weighted_mean import Mean
from layerseq.compiler import Chunk
from layerseq.errors import BadTypeError, BadValueError

Metrics = dict[str, jax.Array]

_BETWEEN_NAMES = "\0"


class _Kind(enum.Enum):
    """What an entry holds, with the prefix of its key. No user's metric may begin with "val_"."""

    # The sum of the weights of a `Mean`.
    WEIGHT = "val_: weight of "
    # A number for each of several names. One output for each layer would make the program grow.
    VECTOR = "val_: vector of "
    # An empty array, for an optimizer that the step leaves idle. As an output, it stays with a cached trace.
    IDLE = "val_: idle "
    # One metric. It comes last, since every key has this prefix.
    VALUE = ""


class _Key(NamedTuple):
    """The meaning of a key in `Metrics`. The keys themselves are strings, which JAX can sort."""

    kind: _Kind
    names: tuple[str, ...] = ()

    def encode(self) -> str:
        return self.kind.value + _BETWEEN_NAMES.join(self.names)

    @classmethod
    def parse(cls, key: str) -> "_Key":
        kind = next(kind for kind in _Kind if key.startswith(kind.value))
        rest = key.removeprefix(kind.value)
        if kind is _Kind.VECTOR:
            return cls(kind, tuple(rest.split(_BETWEEN_NAMES)))
        return cls(kind, (rest,))


class NamedNumbers(Mapping[str, jax.Array]):
    """Named numbers that lie in one vector, and so leave the program as one output."""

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
            flat[_Key(_Kind.VECTOR, tuple(own)).encode()] = value.vector
        else:
            flat.update(entries_for(name, value))
    return flat


def entries_for(name: str, value: Any) -> Metrics:
    """The entry of one metric, and that of its weight if it is a Mean."""
    if isinstance(value, Mean):
        return {name: value.value, _Key(_Kind.WEIGHT, (name,)).encode(): value.weight}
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


def names_in(metrics: Mapping[str, object]) -> Iterator[str]:
    """The names that the history gets from these entries."""
    for kind, names in map(_Key.parse, metrics):
        if kind in (_Kind.VALUE, _Kind.VECTOR):
            yield from names


def by_name(results: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The results of some steps, each with a row for each step, under the history's names."""
    named: dict[str, np.ndarray] = {}
    for key, rows in results.items():
        kind, names = _Key.parse(key)
        if kind is _Kind.VALUE:
            named[key] = rows
        elif kind is _Kind.VECTOR:
            named.update(zip(names, rows.T, strict=False))
    return named


def weight_of(name: str, results: Mapping[str, Any]) -> Any:
    """The weight of a metric that is a Mean, or None."""
    return results.get(_Key(_Kind.WEIGHT, (name,)).encode())


def mark_idle(metrics: Metrics, number: int) -> None:
    """Notes that the step trains none of the parameters of the optimizer with this number."""
    metrics[_Key(_Kind.IDLE, (str(number),)).encode()] = jnp.zeros(0)


def idle_in(results: Mapping[str, object]) -> set[int]:
    """The optimizers that these steps have left idle."""
    return {int(names[0]) for kind, names in map(_Key.parse, results) if kind is _Kind.IDLE}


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
        self._batches = 0
        self.first_nan: tuple[Chunk, int] | None = None  # a chunk, and its batch whose loss is NaN

    def add(self, metrics: Mapping[str, np.ndarray], chunk: Chunk, examples: int) -> None:
        """Adds a chunk's next batches, which each have so many examples. Each metric has a row for each."""
        is_nan = np.isnan(metrics["loss"])
        if self.first_nan is None and is_nan.any():
            self.first_nan = chunk, self._batches - chunk.first + int(is_nan.argmax())
        self._batches += len(is_nan)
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
