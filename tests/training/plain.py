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
    past: list = dataclasses.field(default_factory=list)  # the weight after each update
    waited: int = 0  # updates for which it was frozen from its start, and so had no average
    gathered: np.ndarray | None = None
    keep: np.ndarray | bool = True

    def set_mask(self, keep):
        self.keep = True if keep is None else keep
        self.weight, self.past = self.weight * self.keep, [weight * self.keep for weight in self.past]

    def average(self, decay):
        if not (decay and self.past):
            return self.weight
        return np.average(self.past, 0, decay ** np.arange(len(self.past))[::-1])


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
    updates_a_step: int = 1
    steps: int = 0
    updates: int = 0
    position: int = 0  # in the data

    def copy(self):
        return copy.deepcopy(self)

    def step(self, x, key):
        for layer in self.layers:
            layer.weight = layer.weight * layer.keep
        for _ in range(self.updates_a_step):
            loss, moved = self._gather(x, key)
        for layer, new in zip(self.layers, moved, strict=True):
            layer.mean, layer.variance = map(np.asarray, new)
        self.steps += 1
        self.position += 1
        return float(loss)

    def _gather(self, x, key):
        weights = [layer.weight for layer in self.layers]
        statistics = [(layer.mean, layer.variance) for layer in self.layers]
        fixed = [layer.frozen for layer in self.layers]
        (loss, moved), gradients = _gradient(weights, statistics, fixed, x, key)
        self.updates += 1
        for layer, gradient in zip(self.layers, gradients, strict=True):
            if not layer.frozen:
                layer.gathered = np.asarray(gradient) + (0 if layer.gathered is None else layer.gathered)
        if self.updates % self.accumulate == 0:
            for layer in self.layers:
                self._update(layer)
        return loss, moved

    def start_averages(self):
        for layer in self.layers:
            layer.is_averaged |= not layer.frozen

    def _update(self, layer):
        if layer.is_averaged and not layer.past:
            layer.past = [layer.weight] * layer.waited
        if layer.gathered is not None and not layer.frozen:
            state = layer.state or TX.init(layer.weight)
            updates_made = np.int32(self.updates // self.accumulate - 1)
            gradient = layer.keep * layer.gathered / self.accumulate
            weight, layer.state = _update(gradient, state, layer.weight, updates_made)
            layer.weight = np.asarray(weight) * layer.keep
        layer.gathered = None
        if layer.is_averaged:
            layer.past.append(layer.weight)
        else:
            layer.waited += 1

    def averaged(self):
        return [layer.average(self.ema) for layer in self.layers]

    def score(self, x, key):
        statistics = [(layer.mean, layer.variance) for layer in self.layers]
        (loss, _), _ = _gradient(self.averaged(), statistics, [True] * len(self.layers), x, key)
        return float(loss)
