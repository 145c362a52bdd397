"""Reads and sets the random generators of Python, NumPy and PyTorch, which all have another way for that."""

import json
import math
import random
import struct
import sys
from typing import Any

import numpy as np
from flax import nnx

# A generator, or a module that has the methods of its global one.
Generator = Any

_PYTHON = struct.Struct("<I625Id")  # the version, the Mersenne Twister, and a Gaussian that waits


def global_generators() -> dict[str, Generator]:
    """The global generators, by their names in a message. PyTorch's is there once that is imported."""
    found: dict[str, Generator] = {"np.random": np.random, "Python's random": random}
    torch_generator = getattr(sys.modules.get("torch"), "default_generator", None)
    if torch_generator is not None:
        found["PyTorch's generator"] = torch_generator
    return found


def is_generator(value: object) -> bool:
    """Whether `value` is a generator with a state. An `np.random.Generator` only holds one."""
    kind = type(value)
    if issubclass(kind, np.random.BitGenerator | np.random.RandomState | random.Random):
        return not issubclass(kind, random.SystemRandom)
    return (kind.__module__, kind.__name__) == ("torch._C", "Generator")


def state_of(generator: Generator) -> bytes:
    """Where a generator stands. Unlike a pickle, this is safe to read from a file."""
    if generator is random or isinstance(generator, random.Random):
        version, words, gaussian = generator.getstate()
        return _PYTHON.pack(version, *words, math.nan if gaussian is None else gaussian)
    if isinstance(generator, np.random.BitGenerator):
        return _as_json(generator.state)
    if generator is np.random or isinstance(generator, np.random.RandomState):
        return _as_json(generator.get_state(legacy=False))
    return generator.get_state().numpy().tobytes()


def set_state(generator: Generator, state: bytes) -> None:
    """Takes a generator back to what `state_of` gave."""
    if generator is random or isinstance(generator, random.Random):
        version, *words, gaussian = _PYTHON.unpack(state)
        generator.setstate((version, tuple(words), None if math.isnan(gaussian) else gaussian))
    elif isinstance(generator, np.random.BitGenerator):
        generator.state = json.loads(state)
    elif generator is np.random or isinstance(generator, np.random.RandomState):
        generator.set_state(json.loads(state))
    else:
        torch = sys.modules["torch"]
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))


def _as_json(state: object) -> bytes:
    return json.dumps(state, default=np.ndarray.tolist).encode()


def mark_unseeded(key: nnx.Variable) -> None:
    """Notes a stream's key that layerseq has seeded from a global generator. It differs in each process."""
    key.set_metadata(unseeded=True)


def is_unseeded(variable: nnx.Variable) -> bool:
    """Whether `mark_unseeded` has noted it. Then its first value does not tell one run from another."""
    return variable.get_metadata().get("unseeded", False)
