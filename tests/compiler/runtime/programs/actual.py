"""Runs a program with layerseq."""

import argparse
import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import layerseq as ls
from tests.compiler.runtime.programs.description import (
    OPTIMIZERS,
    TRAINING,
    initial_weight,
    scale_of,
    slope_of,
)
from tests.compiler.runtime.programs.loops import LOOPS, chain, loss_of, shared_helper, with_slope


class World:
    """What the layers and the loss can reach besides the model."""

    def __init__(self, program):
        value = optax.value_of_this_run if program.sweep else 1.0
        self.helper = shared_helper(0.6 * value) if program.helper else lambda x: x
        self.settings, self.weights, self.seen = argparse.Namespace(gain=1.0), np.ones(1), []
        self.rngs, self.tied = nnx.Rngs(0), nnx.Param(jnp.eye(2))
        self.static_index, self.traced_index = 0, nnx.Variable(jnp.array(0))


class Layer(nnx.Module):
    def __init__(self, features, number, world, allows_vjp_rule):
        self.features, self.world = tuple(features), world
        self.weight = world.tied if "tie" in features else nnx.Param(jax.device_put(initial_weight(number)))
        self.scale = scale_of(features, number)
        if "dropout" in features:
            self.dropout = nnx.Dropout(0.05 + 0.02 * number, rngs=nnx.Rngs(number))
        if "statistic" in features:
            self.mean = nnx.BatchStat(jnp.zeros(2))
        slope = slope_of(features, number)
        if slope is not None:
            self.rule = with_slope(slope, reverse=allows_vjp_rule and "number" in features)

    def __call__(self, x):
        h = x
        if "norm" in self.features:
            h = h / (jnp.linalg.norm(h, axis=-1, keepdims=True) + 0.5)
        h = self.world.helper(jnp.tanh(h @ self.weight[...] + 0.1)) * self.scale
        if "setting" in self.features:
            h = h * self.world.settings.gain
        if "effect" in self.features:
            self.world.seen.append(len(self.world.seen))
            h = h + 0.1 * np.sin(np.arange(2) * len(self.world.seen))
        if "noise" in self.features:
            h = h + 0.1 * jax.random.normal(self.world.rngs(), h.shape)
        if "dropout" in self.features:
            h = self.dropout(h)
        if "statistic" in self.features:
            self.mean[...] = 0.5 * self.mean[...] + jax.lax.stop_gradient(h.mean(0))
            h = h - 0.1 * self.mean[...]
        if hasattr(self, "rule"):
            h = self.rule(h)
        return x + h


def _listed(model):
    return model.layers if isinstance(model, nnx.Sequential) else model


def _all(model):
    layers = []
    for layer in _listed(model):
        layers += layer if isinstance(layer, ls.Switch) else [layer]
    return layers


def _weights(model):
    return [layer.weight[...] for layer in _all(model)]


def _outputs(program, world, model, x):
    keywords = {}
    if program.switch == "static":
        keywords["index"] = world.static_index
    if program.switch == "traced":
        keywords["index"] = world.traced_index[...]
    layers = list(_listed(model))
    if program.switch:
        layers[-1] = functools.partial(layers[-1], **keywords)

    def call(x):
        if program.holder == "ours" or (callable(model) and not keywords):
            return model(x, **keywords)
        return chain(layers, x)

    world.seen.clear()  # So a second trace gives what the first gave.
    if program.sweep:
        x = x * optax.value_of_this_run
    x = world.helper(x)
    match program.loop:
        case "call":
            return call(x)
        case "twice":
            return call(call(x))
        case "in a scan":
            return jax.lax.scan(lambda h, _: (call(h), None), x, length=2)[0]
        case "activations" if program.holder == "ours":
            return sum(model.activations(x, **keywords)[::2])
    return LOOPS[program.loop](layers, x)


def _functions(program, world):
    """A new loss, and a new compiled function of `(model, optimizer, x)`."""

    def loss_fn(model, x):
        return world.weights[0] * loss_of(_outputs(program, world, model, x))

    def steepness(model, x):
        return sum(jnp.sum(array**2) for array in ls.grad(loss_fn)(model, x).values())

    def direction(model):
        return {path: jnp.cos(array) for path, array in ls.parameters(model).items()}

    def step(model, optimizer, x):
        loss, tangent = ls.value_and_grad(loss_fn)(model, x)
        optimizer.update(model, tangent)
        return loss

    others = {
        "forward": lambda model, _, x: loss_fn(model, x),
        "jvp": lambda model, _, x: ls.jvp(loss_fn, model, direction(model), x),
        "jvp of grad": lambda model, _, x: ls.jvp(steepness, model, direction(model), x),
        "grad of grad": lambda model, _, x: list(ls.grad(steepness)(model, x).values()),
        "outer grad": lambda model, _, x: _outputs(program, world, model, x),
    }
    return loss_fn, ls.jit(others.get(program.way, step), pack=program.pack)


class Actual:
    def __init__(self, program):
        self.program, self.world = program, World(program)
        layers = program.build(self)
        if program.holder == "ours":
            self.model = ls.Sequential(layers, pack=program.pack, remat=program.remat)
        elif program.holder == "nnx.Sequential":
            self.model = nnx.Sequential(*layers)
        else:
            self.model = nnx.List(layers)
        self.layers = _listed(self.model)
        self.optimizer = None
        if program.way in TRAINING:
            self.optimizer = ls.Optimizer(self.model, OPTIMIZERS[program.optimizer])
        self.loss_fn, self.compiled = _functions(program, self.world)
        self.results = {}

    def layer(self, number):
        allows_vjp_rule = "jvp" not in self.program.way  # JAX has no forward mode for a custom_vjp.
        return Layer(self.program.features(number), number, self.world, allows_vjp_rule)

    def switch(self, branches):
        return ls.Switch(branches)

    def set_weight(self, layer, value):
        layer.weight.set_value(jnp.asarray(value))

    def freeze(self, layer):
        ls.freeze(layer)

    def eval(self):
        self.model.eval()

    def run(self, calls):
        """The results by name. "copies" has each reading of the copy that layerseq did not refuse."""
        if self.program.way == "fit":
            self._fit(calls)
        elif self.program.way.startswith("hold"):
            self._hold(calls)
        else:
            for call in range(calls):
                self._prepare(call)
                self._call(call)
        layers = _all(self.model)
        streams = [layer.dropout.rngs for layer in layers if "dropout" in layer.features]
        return self.results | {
            "weights": _weights(self.model),
            "means": [layer.mean[...] for layer in layers if "statistic" in layer.features],
            "draws": [stream.count[...] for stream in [*streams, self.world.rngs.default]],
        }

    def _prepare(self, call):
        if call == self.program.calls - 1:
            self.program.apply_change(self)
        if self.program.switch == "static":
            self.world.static_index = self.program.index(call)
        if self.program.switch == "traced":
            self.world.traced_index.set_value(jnp.array(self.program.index(call)))

    def _call(self, call):
        x = jnp.asarray(self.program.input())
        function = functools.partial(self.compiled, self.model, self.optimizer)
        if self.program.way == "outer grad":
            result = jax.grad(lambda x: self.world.weights[0] * loss_of(function(x)))(x)
        else:
            result = function(x)
        self.results[f"call {call}"] = result

    def _fit(self, calls):
        later = list(range(1, calls))

        def between_epochs(*_):
            if later:
                self._prepare(later.pop(0))

        self._prepare(0)
        data = (self.program.input(),)
        options = {"epochs": calls, "callbacks": [between_epochs], "pack": self.program.pack}
        history = ls.fit(self.model, self.loss_fn, data, self.optimizer, allow_eval=True, **options)
        self.results.update({f"call {call}": loss for call, loss in enumerate(history["loss"])})

    def _hold(self, calls):
        """The first two calls share a block. The change comes between the blocks."""
        target = None
        if self.program.way == "hold and copy" and calls > 1:
            target = Actual(self.program).model
        with contextlib.ExitStack() as block:
            block.enter_context(ls.hold(self.model, self.optimizer))
            for call in range(min(calls, 2)):
                self._prepare(call)
                self._call(call)
                if call == 0 and target is not None:
                    target = self._copy_into(target)
            self._read_copy(target)
            if target is not None:
                with contextlib.suppress(ls.UsageError):  # The end of the block may refuse the copy too.
                    block.close()
        self._read_copy(target)
        for call in range(2, calls):
            self._prepare(call)
            with ls.hold(self.model, self.optimizer):
                self._call(call)

    def _copy_into(self, target):
        try:
            nnx.update(target, nnx.state(self.model))
        except ls.UsageError:
            return None
        return target

    def _read_copy(self, target):
        if target is not None:
            with contextlib.suppress(ls.UsageError):
                self.results.setdefault("copies", []).append(ls.jit(_weights)(target))


def run(program, unwatched):
    """The results by name. In a sweep, a first run with another model and function sees another value."""
    if not program.sweep:
        return Actual(program).run(program.calls)
    try:
        optax.value_of_this_run = 1.0  # The globals of a framework are not watched.
        Actual(program).run(calls=1)
        optax.value_of_this_run = unwatched
        return Actual(program).run(program.calls)
    finally:
        del optax.value_of_this_run
