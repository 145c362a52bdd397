"""Runs a program without layerseq: pure layers, JAX's transforms, and an Optax state for each weight."""

import argparse
import functools

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from tests.compiler.runtime.programs.description import (
    OPTIMIZERS,
    TRAINING,
    initial_weight,
    scale_of,
    slope_of,
)
from tests.compiler.runtime.programs.loops import LOOPS, loss_of, shared_helper, with_slope

_UPDATES = {name: jax.jit(tx.update) for name, tx in OPTIMIZERS.items()}


class Twin:
    """What is fixed about a layer. Its weight and its state are in the dicts of the `Reference`."""

    def __init__(self, features, number):
        self.features, self.number = features, number
        self.name = "tied" if "tie" in features else str(number)
        self.scale = scale_of(features, number)


class Reference:
    def __init__(self, program, unwatched):
        self.program, self.unwatched = program, unwatched
        self.world = argparse.Namespace(settings=argparse.Namespace(gain=1.0), weights=np.ones(1))
        self.helper = shared_helper(0.6 * unwatched) if program.helper else lambda x: x
        self.weights, self.moments, self.frozen = {}, {}, set()
        self.state = {"noise": 0}
        self.training, self.index = True, 0
        self.layers = program.build(self)

    def layer(self, number):
        twin = Twin(self.program.features(number), number)
        if twin.name not in self.weights:
            self.set_weight(twin, np.eye(2) if twin.name == "tied" else initial_weight(number))
            self.moments[twin.name] = OPTIMIZERS[self.program.optimizer].init(self.weights[twin.name])
        self.state[f"mean {number}"] = np.zeros(2)
        self.state[f"dropout {number}"] = 0
        return twin

    def switch(self, branches):
        return branches

    def set_weight(self, twin, value):
        self.weights[twin.name] = jnp.asarray(value)

    def freeze(self, twin):
        self.frozen.add(twin.name)

    def eval(self):
        self.training = False

    def run(self):
        """The results by name, as `actual.run` gives them."""
        results = {}
        for call in range(self.program.calls):
            if call == self.program.calls - 1:
                self.program.apply_change(self)
            self.index = self.program.index(call)
            results[f"call {call}"] = self._call(jnp.asarray(self.program.input()))
            if call == 0 and self.program.way == "hold and copy":
                results["copy"] = [self.weights[twin.name] for twin in self._all()]
        twins = self._all()
        results["weights"] = [self.weights[twin.name] for twin in twins]
        results["means"] = [self.state[f"mean {t.number}"] for t in twins if "statistic" in t.features]
        results["draws"] = [self.state[f"dropout {t.number}"] for t in twins if "dropout" in t.features]
        results["draws"].append(self.state["noise"])
        return results

    def _all(self):
        twins = []
        for layer in self.layers:
            twins += layer if isinstance(layer, list) else [layer]
        return twins

    def _chosen(self):
        return [layer[self.index] if isinstance(layer, list) else layer for layer in self.layers]

    def _call(self, x):
        weights = self.weights
        names = list(dict.fromkeys(twin.name for twin in self._all()))
        direction = jax.tree.map(jnp.cos, weights)

        def loss(weights):
            return self._loss(weights, x)

        def steepness(weights):
            gradient, _ = jax.grad(loss, has_aux=True)(weights)
            return sum(jnp.sum(array**2) for array in gradient.values())

        if self.program.way in TRAINING:
            (value, self.state), gradient = jax.value_and_grad(loss, has_aux=True)(weights)
            self._update(gradient)
            return value
        match self.program.way:
            case "forward":
                value, self.state = loss(weights)
                return value
            case "jvp":
                value, slope, self.state = jax.jvp(loss, (weights,), (direction,), has_aux=True)
                return value, slope
            case "jvp of grad":
                return jax.jvp(steepness, (weights,), (direction,))
            case "grad of grad":
                gradient = jax.grad(steepness)(weights)
                return [gradient[name] for name in names]
            case "outer grad":
                return jax.grad(lambda x: self._loss(weights, x)[0])(x)

    def _update(self, gradient):
        update = _UPDATES[self.program.optimizer]
        for name in self.weights.keys() - self.frozen:
            if self._is_used(name):
                step, self.moments[name] = update(gradient[name], self.moments[name], self.weights[name])
                self.weights[name] = self.weights[name] + step

    def _is_used(self, name):
        """Whether a NaN from that weight would reach the loss. It passes a factor of zero, as use does."""

        def stand_in(twin, x):
            return x + (np.nan if twin.name == name else 1.0)

        layers = [functools.partial(stand_in, twin) for twin in self._chosen()]
        return np.isnan(loss_of(LOOPS[self.program.loop](layers, np.ones((3, 2)))))

    def _loss(self, weights, x):
        state = {**self.state, "effects": 0}
        layers = [functools.partial(self._apply, twin, weights[twin.name], state) for twin in self._chosen()]
        outputs = LOOPS[self.program.loop](layers, self.helper(x * self.unwatched))
        return self.world.weights[0] * loss_of(outputs), state

    def _apply(self, twin, weight, state, x):
        features, h = twin.features, x
        if "norm" in features:
            h = h / (jnp.linalg.norm(h, axis=-1, keepdims=True) + 0.5)
        h = self.helper(jnp.tanh(h @ weight + 0.1)) * twin.scale
        if "setting" in features:
            h = h * self.world.settings.gain
        if "effect" in features:
            state["effects"] += 1
            h = h + 0.1 * np.sin(np.arange(2) * state["effects"])
        if "noise" in features:
            h = h + 0.1 * jax.random.normal(_next_key(jax.random.key(0), state, "noise"), h.shape)
        if "dropout" in features and self.training:
            key = _next_key(_dropout_key(twin.number), state, f"dropout {twin.number}")
            kept = 0.95 - 0.02 * twin.number
            h = jnp.where(jax.random.bernoulli(key, kept, h.shape), h / kept, 0)
        if "statistic" in features:
            name = f"mean {twin.number}"
            state[name] = 0.5 * state[name] + jax.lax.stop_gradient(h.mean(0))
            h = h - 0.1 * state[name]
        slope = slope_of(features, twin.number)
        if slope is not None:
            h = with_slope(slope)(h)
        return x + h


def _next_key(key, state, counter):
    """What one of Flax's random streams gives."""
    state[counter] += 1
    return jax.random.fold_in(key, state[counter] - 1)


@functools.cache
def _dropout_key(number):
    """Flax's versions derive it from the seed in different ways."""
    return nnx.Dropout(0.5, rngs=nnx.Rngs(number)).rngs.key[...]
