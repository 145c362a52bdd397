"""Generated programs give the results of eager Python under `ls.jit`, `ls.hold` and `fit`.

`make fuzz` sets LAYERSEQ_FUZZ to run many more of them.
"""

import argparse
import contextlib
import dataclasses
import os

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import layerseq as ls
from tests.helpers import arrays, assert_close

COUNT = int(os.environ.get("LAYERSEQ_FUZZ", 0))
X = np.random.default_rng(0).normal(size=(3, 2))
DECAYING = optax.chain(optax.add_decayed_weights(0.5), optax.sgd(0.1))


def with_slope(slope, reverse):
    """The identity, with another derivative."""
    if reverse:
        function = jax.custom_vjp(lambda x: x)
        function.defvjp(lambda x: (x, None), lambda _, g: (slope * g,))
    else:
        function = jax.custom_jvp(lambda x: x)
        function.defjvp(lambda primals, tangents: (primals[0], slope * tangents[0]))
    return function


class Layer(nnx.Module):
    def __init__(self, features, index, world):
        random = np.random.default_rng(index)
        self.weight = nnx.Param(jax.device_put(random.normal(size=(2, 2))))
        self.scale = 0.3 + 0.1 * index if "number" in features else 0.5
        self.features, self.world = features, world
        if "tie" in features:
            self.weight = world.tied
        if "dropout" in features:
            self.dropout = nnx.Dropout(0.05 * index, rngs=nnx.Rngs(index))
        if "statistic" in features:
            self.mean = nnx.BatchStat(jnp.zeros(2))
        if "rule" in features or "rules" in features:
            self.rule = with_slope(1 + index // 3 if "rules" in features else 2, reverse="number" in features)

    def __call__(self, x):
        h = jnp.tanh(x @ self.weight[...]) * self.scale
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
        return x + (self.rule(h) if hasattr(self, "rule") else h)


def chain(layers, x):
    for layer in layers:
        x = layer(x)
    return x


def skips(layers, x):
    kept = []
    for layer in layers[: len(layers) // 2]:
        kept.append(x := layer(x))
    for layer in layers[len(layers) // 2 :]:
        x = layer(x + 0.5 * kept.pop() if kept else x)
    return x


def two_back(layers, x):
    before = x
    for layer in layers:
        before, x = x, layer(x) - 0.5 * before
    return x


def running_sum(layers, x):
    total = 0.0
    for layer in layers:
        total += (x := layer(x)).mean()
    return x + total


def injected(layers, x):
    h = x
    for layer in layers:
        h = layer(h) + 0.1 * x
    return h


def unread_tail(layers, x):
    return [x := layer(x) for layer in layers][len(layers) // 2]


def called(model, x):
    return model(x) if callable(model) else chain(model, x)


LOOPS = {
    "call": called,
    "twice": lambda model, x: called(model, called(model, x)),
    "in a scan": lambda model, x: jax.lax.scan(lambda h, _: (called(model, h), None), x, length=2)[0],
    "activations": lambda m, x: sum(m.activations(x)[::2]) if isinstance(m, ls.Sequential) else called(m, x),
    "reversed": lambda model, x: chain(listed(model)[::-1], x),
    "every other": lambda model, x: chain(listed(model)[::2], x),
    "side by side": lambda model, x: sum(layer(x) for layer in listed(model)),
    **{
        loop.__name__: lambda model, x, loop=loop: loop(listed(model), x)
        for loop in (chain, skips, two_back, running_sum, injected, unread_tail)
    },
}
STATEFUL = {"dropout", "statistic", "noise"}
FEATURES = ["number", "tie", "rule", "rules", "setting", "effect", *sorted(STATEFUL)]


def listed(model):
    return list(model.layers if isinstance(model, nnx.Sequential) else model)


CHANGES = {
    "nothing": lambda model, world: None,
    "setting": lambda model, world: setattr(world.settings, "gain", world.settings.gain * 0.5),
    "loss weight": lambda model, world: world.weights.__setitem__(0, 2.0),
    "attribute": lambda model, world: setattr(listed(model)[1], "scale", -0.25),
    "weight": lambda model, world: listed(model)[-1].weight.set_value(jnp.eye(2)),
    "freeze": lambda model, world: ls.freeze(listed(model)[0]),
    "eval": lambda model, world: model.eval(),
}


@dataclasses.dataclass
class Program:
    kinds: list
    pattern: list
    holder: str
    loop: str
    pack: object
    remat: object
    change: str
    way: str

    def run(self, way):
        world = World()
        kinds = [self.kinds[kind % len(self.kinds)] for kind in self.pattern]
        # Flax lets no Variable change inside a bare scan, and JAX traces its body once.
        kinds = [k - STATEFUL - {"effect"} if self.loop == "in a scan" else k for k in kinds]
        layers = [Layer(features, index, world) for index, features in enumerate(kinds)]
        model = {
            "ours": lambda: ls.Sequential(
                layers, pack=self.pack, remat=None if way == "eager" else self.remat
            ),
            "nnx.Sequential": lambda: nnx.Sequential(*layers),
            "nnx.List": lambda: nnx.List(layers),
        }[self.holder]()
        loop = LOOPS[self.loop]

        def loss_fn(model, x):
            world.seen.clear()
            return world.weights[0] * jnp.log1p(jnp.mean(loop(model, x) ** 2))

        def step(model, optimizer, x):
            loss, tangent = ls.value_and_grad(loss_fn)(model, x)
            optimizer.update(model, tangent)
            return loss

        def by_hand(model, optimizer, x):
            loss, tangent = ls.value_and_grad(loss_fn)(model, x)
            used = {path: value for path, value in ls.parameters(model).items() if path not in tangent.unused}
            ls.move(
                model,
                {p: -0.1 * (tangent[p] + 0.5 * used[p]) if p in used else 0 * tangent[p] for p in tangent},
            )
            return loss

        def change(*_):
            CHANGES[self.change](model, world)

        optimizer, losses = ls.Optimizer(model, DECAYING), []
        if way == "fit":
            losses += list(
                ls.fit(model, loss_fn, (X,), optimizer, epochs=2, callbacks=[change], pack=self.pack)["loss"]
            )
        else:
            plain, compiled = (
                (lambda m, _, x: loss_fn(m, x),) * 2 if self.way == "forward" else (by_hand, step)
            )
            function = plain if way == "eager" else ls.jit(compiled, pack=self.pack)
            for _ in range(2):
                with ls.hold(model, optimizer) if way == "hold" else contextlib.nullcontext():
                    losses.append(function(model, optimizer, jnp.asarray(X)))
                change()
        return np.array(losses), arrays(model), arrays(world.rngs)


class World:
    """What the layers and the loss can reach besides the model."""

    def __init__(self):
        self.settings, self.weights, self.seen = argparse.Namespace(gain=1.0), np.ones(1), []
        self.rngs, self.tied = nnx.Rngs(0), nnx.Param(jnp.eye(2))


@st.composite
def programs(draw):
    def one_of(options):
        return draw(st.sampled_from(list(options)))

    kinds = draw(st.lists(st.frozensets(st.sampled_from(FEATURES), max_size=3), min_size=1, max_size=2))
    pattern = draw(st.lists(st.integers(0, 1), min_size=1, max_size=2)) * draw(st.integers(2, 4))
    return Program(
        kinds,
        draw(st.lists(st.integers(0, 1), max_size=1)) + pattern,
        one_of(["ours", "nnx.List", "nnx.Sequential"]),
        one_of(LOOPS),
        one_of([True, True, "auto"]),
        one_of([None, None, "layer", "sqrt"]),
        one_of(CHANGES),
        one_of(["jit", "fit", "hold", "forward"]),
    )


@pytest.mark.parametrize("part", range(2 if COUNT else 1))
def test_generated_programs_equal_eager_python(part, monkeypatch):
    if part == 0:  # These small programs then take the path of wide ones.
        monkeypatch.setattr("layerseq.runtime.holding._FEWEST_BYTES_REUSED", 0)
    held = []

    @settings(max_examples=COUNT or 12, derandomize=not COUNT, phases=[Phase.generate])
    @given(programs())
    def check(program):
        with jax.enable_x64(True):
            assert_close(program.run(program.way), program.run("eager"), 1e-9)
        held.append(program)
        if (
            len(held) % 100 == 0
        ):  # Each compiled program holds memory mappings, of which there are only so many.
            jax.clear_caches()

    check()
    print(f"{len(held)} programs held")
