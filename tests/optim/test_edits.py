import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule

import layerseq as ls
from tests.helpers import (
    Block,
    assert_close,
    assert_same_bits,
    blocks,
    inputs,
    linear,
    siblings,
    train_step,
)

TX = optax.adamw(0.05, weight_decay=0.1)
STEP = ls.jit(train_step)
sides, positions = st.sampled_from(["net_a", "net_b"]), st.integers(0, 7)


class Editing(RuleBasedStateMachine):
    """The reference is one plain Optax optimizer, float32 copy and average for each Linear, kept by
    identity.
    """

    @initialize(part=st.booleans(), master=st.booleans())
    def start(self, part, master):
        self.model, self.part, self.dtype = (
            siblings(3, pack=True),
            part,
            jnp.bfloat16 if master else jnp.float32,
        )
        self.states, self.frozen, self.seed, self.weights, self.averages = {}, set(), 10, {}, {}
        for net in (self.model.net_a, self.model.net_b):
            net[:] = [self.block() for _ in net]
        self.optimizer = ls.Optimizer(self.model.net_a if part else self.model, TX, ema=0.9, master=master)

    def block(self):
        self.seed += 1
        block = Block(nnx.Rngs(0))
        block.linear = linear(self.seed, param_dtype=self.dtype)
        return block

    def pick(self, side, position):
        net = getattr(self.model, side)
        return net, position % len(net)

    @rule(side=sides, position=positions, function=st.booleans())
    def insert(self, side, position, function):
        getattr(self.model, side).insert(position, jnp.sin if function else self.block())

    @rule(side=sides, position=positions, keep=st.booleans())
    def delete_or_move(self, side, position, keep):
        net, index = self.pick(side, position)
        if len(net) > 1:
            layer = net.pop(index)
            if keep:
                (self.model.net_b if side == "net_a" else self.model.net_a).append(layer)

    @rule(side=sides, a=positions, b=positions)
    def swap(self, side, a, b):
        (net, i), (_, j) = self.pick(side, a), self.pick(side, b)
        net[i], net[j] = net[j], net[i]

    @rule(side=sides, position=positions, sublayer=st.booleans())
    def replace(self, side, position, sublayer):
        net, index = self.pick(side, position)
        if sublayer and isinstance(net[index], Block):
            net[index].linear = self.block().linear
        else:
            net[index] = self.block()

    @rule(side=sides, position=positions)
    def toggle_freeze(self, side, position):
        net, index = self.pick(side, position)
        if isinstance(net[index], Block):
            (ls.unfreeze if net[index].linear in self.frozen else ls.freeze)(net[index : index + 1])
            self.frozen ^= {net[index].linear}

    @rule(both=st.booleans())
    def step(self, both):
        self.check_step(STEP, both)

    @rule(both=st.booleans())
    def eager_step(self, both):
        self.check_step(train_step, both)

    def teardown(self):
        if hasattr(self, "model"):
            self.check_step(STEP, True)

    def check_step(self, step, both):
        nets = [list(self.model.net_a), list(self.model.net_b)]
        layers = [layer.linear for net in nets for layer in net if isinstance(layer, Block)]
        active = [layer.linear for net in nets[: 1 + both] for layer in net if isinstance(layer, Block)]
        expected = [(layer.kernel[...], layer.bias[...]) for layer in layers]

        def loss(values):
            supply, total = iter(values), 0
            for net in nets[: 1 + both]:
                x = inputs()
                for layer in net:
                    kernel, bias = next(supply) if isinstance(layer, Block) else (None, None)
                    x = layer(x) if kernel is None else x + 0.5 * jnp.tanh(x @ kernel + bias)
                total += x
            return jnp.mean(total**2)

        served = [layer.linear for net in nets[: 2 - self.part] for layer in net if isinstance(layer, Block)]
        for kept in (self.states, self.weights, self.averages):  # A layer that left the part starts afresh.
            for layer in kept.keys() - served:
                del kept[layer]
        for layer, value, gradient in zip(layers, expected, jax.grad(loss)(expected), strict=True):
            weights = self.weights.setdefault(layer, widened(value))
            if layer in served and layer in active and layer not in self.frozen:
                state = self.states.get(layer) or TX.init(weights)
                updates, self.states[layer] = TX.update(widened(gradient), state, weights)
                self.weights[layer] = optax.apply_updates(weights, updates)
            if layer in served:
                self.averages.setdefault(layer, []).append(self.weights[layer])
        step(self.model, self.optimizer, inputs(), both=both)
        average = self.optimizer.averaged(self.model)
        copies = [
            layer.linear
            for net in (average.net_a, average.net_b)
            for layer in net
            if isinstance(layer, Block)
        ]
        # Where a rounding of bfloat16 goes the other way, it is off by one step.
        tolerance = 1e-4 if self.dtype == jnp.float32 else 2**-7
        for layer, copy in zip(layers, copies, strict=True):
            actual = [widened((found.kernel[...], found.bias[...])) for found in (layer, copy)]
            past = self.averages.get(layer, [self.weights[layer]])
            shares = 0.9 ** jnp.arange(len(past))[::-1]
            mean = tuple(jnp.average(jnp.stack(each), 0, shares) for each in zip(*past, strict=True))
            assert_close(actual, [self.weights[layer], mean], tolerance)


def widened(arrays):
    return tuple(array.astype(jnp.float32) for array in arrays)


TestEditing = Editing.TestCase
TestEditing.settings = settings(max_examples=6, stateful_step_count=14)


def trained(depth=4):
    model = blocks(depth)
    optimizer = ls.Optimizer(model, optax.adam(0.01))
    for _ in range(3):
        STEP(model, optimizer, inputs())
    return model, optimizer


def test_survivors_keep_their_moments_and_a_new_layer_steps_by_the_learning_rate():
    model, optimizer = trained()
    before = [optimizer.state_of(f"{i}/linear/kernel") for i in range(4)]
    model[0], model[2] = model[2], model[0]
    model.insert(1, jnp.tanh)
    del model[2]
    model.append(new := linear(7))
    optimizer.sync(model)
    assert_same_bits(
        [optimizer.state_of(f"{i}/linear/kernel") for i in (0, 2, 3)], [before[i] for i in (2, 0, 3)]
    )
    kernel = new.kernel[...]
    STEP(model, optimizer, inputs())
    np.testing.assert_allclose(np.abs(new.kernel[...] - kernel), 0.01, 1e-3)


def test_removed_state_is_freed():
    model, optimizer = trained()
    size = sum(leaf.size for leaf in jax.tree.leaves(optimizer))
    removed = weakref.ref(model.pop().linear.kernel[...])
    STEP(model, optimizer, inputs())
    gc.collect()
    assert sum(leaf.size for leaf in jax.tree.leaves(optimizer)) == size * 3 // 4
    assert removed() is None


@pytest.mark.parametrize(
    "edit", [lambda m: m.append(linear()), lambda m: m.reverse()], ids=["append", "swap"]
)
def test_inside_another_jit_an_edit_needs_sync(edit):
    (model, optimizer), (reference, plain) = trained(), trained()
    edit(model)
    edit(reference)
    with pytest.raises(ls.StructureError, match=r"optimizer\.sync\(model\)"):
        nnx.jit(train_step)(model, optimizer, inputs())
    optimizer.sync(model)
    nnx.jit(train_step)(model, optimizer, inputs())
    train_step(reference, plain, inputs())
    assert_close(model, reference)


def test_state_follows_layers_into_a_new_container():
    model, optimizer = trained()
    longer = ls.Sequential(linear()) + model
    optimizer.sync(longer)
    STEP(longer, optimizer, inputs())
    assert [int(optimizer.state_of(path)["0/count"]) for path in ("0/bias", "1/linear/bias")] == [1, 4]


def test_copies_go_by_path_and_an_unrelated_model_is_refused():
    model, optimizer = trained()
    twin, twin_optimizer = nnx.clone((model, optimizer))
    STEP(model, optimizer, inputs())
    STEP(twin, twin_optimizer, inputs())
    assert_same_bits(twin, model)
    other = blocks(5)
    with pytest.raises(ls.StructureError, match="4 layers at the top level, but the model has 5"):
        optimizer.sync(other)
