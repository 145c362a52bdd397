"""The reference for the laws of runs: a plain loop, with one Optax state for each parameter."""

import copy
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax

# Optax's own schedules compute in 32 bits.
TX = optax.adamw(lambda count: 0.3 / (1 + 0.1 * count.astype(float)), eps=1e-2, weight_decay=0.1)
MOMENTUM = 0.5  # of the running statistics


def first_weight(number):
    return np.sin(np.array([[1.0, 2.3], [3.7, 5.1]]) * (number + 1))


def noisy_error(outputs, x, key):
    return jnp.mean((outputs - jnp.cos(3 * x) + 0.1 * jax.random.normal(key, x.shape)) ** 2)


@dataclasses.dataclass
class Layer:
    weight: np.ndarray
    mean: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(2))
    variance: np.ndarray = dataclasses.field(default_factory=lambda: np.ones(2))
    frozen: bool = False
    state: object = None  # Optax's
    is_averaged: bool = False
    average: np.ndarray | None = None  # It starts at the weight that the next update finds.
    gathered: np.ndarray | None = None


@jax.jit
def _apply(weight, mean, variance, is_fixed, x):
    h = x @ weight
    own_mean, own_variance = h.mean(0), h.var(0)
    used_mean = jnp.where(is_fixed, mean, own_mean)
    used_variance = jnp.where(is_fixed, variance, own_variance)
    mean = jnp.where(is_fixed, mean, MOMENTUM * mean + (1 - MOMENTUM) * own_mean)
    variance = jnp.where(is_fixed, variance, MOMENTUM * variance + (1 - MOMENTUM) * own_variance)
    return x + jnp.tanh((h - used_mean) / jnp.sqrt(used_variance + 0.1)), (mean, variance)


def _loss(weights, statistics, fixed, x, key):
    h, moved = x, []
    for weight, (mean, variance), is_fixed in zip(weights, statistics, fixed, strict=True):
        h, new = _apply(weight, mean, variance, is_fixed, h)
        moved.append(new)
    return noisy_error(h, x, key), moved


_gradient = jax.jit(jax.value_and_grad(_loss, has_aux=True))


@jax.jit
def _update(gradient, state, weight, updates_made):
    """A parameter counts its own steps for Adam, and all steps for the schedule."""
    adam, decay, schedule = state
    step, state = TX.update(gradient, (adam, decay, schedule._replace(count=updates_made)), weight)
    return weight + step, state


@dataclasses.dataclass
class Plain:
    layers: list
    accumulate: int
    ema: float | None
    steps: int = 0
    position: int = 0  # in the data

    def copy(self):
        return copy.deepcopy(self)

    def step(self, x, key):
        weights = [layer.weight for layer in self.layers]
        statistics = [(layer.mean, layer.variance) for layer in self.layers]
        fixed = [layer.frozen for layer in self.layers]
        (loss, moved), gradients = _gradient(weights, statistics, fixed, x, key)
        self.steps += 1
        self.position += 1
        for layer, gradient, new in zip(self.layers, gradients, moved, strict=True):
            layer.mean, layer.variance = map(np.asarray, new)
            if not layer.frozen:
                layer.gathered = np.asarray(gradient) + (0 if layer.gathered is None else layer.gathered)
        if self.steps % self.accumulate == 0:
            for layer in self.layers:
                self._update(layer)
        return float(loss)

    def start_averages(self):
        for layer in self.layers:
            layer.is_averaged |= not layer.frozen

    def _update(self, layer):
        if layer.is_averaged and layer.average is None:
            layer.average = layer.weight
        if layer.gathered is not None and not layer.frozen:
            state = layer.state or TX.init(layer.weight)
            updates_made = np.int32(self.steps // self.accumulate - 1)
            weight, layer.state = _update(layer.gathered / self.accumulate, state, layer.weight, updates_made)
            layer.weight = np.asarray(weight)
        layer.gathered = None
        if self.ema and layer.average is not None:
            layer.average = self.ema * layer.average + (1 - self.ema) * layer.weight

    def averaged(self):
        has_average = lambda layer: self.ema and layer.average is not None  # noqa: E731
        return [layer.average if has_average(layer) else layer.weight for layer in self.layers]

    def score(self, x, key):
        statistics = [(layer.mean, layer.variance) for layer in self.layers]
        (loss, _), _ = _gradient(self.averaged(), statistics, [True] * len(self.layers), x, key)
        return float(loss)
