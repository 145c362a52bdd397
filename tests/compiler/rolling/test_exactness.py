"""Every case runs twice under `ls.jit`, packed, and must equal the eager loop over a twin."""

import collections
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st

import layerseq as ls
from layerseq import testing
from tests.helpers import Block, assert_close, blocks, inputs, linear, products, square, train_step


def call(model, x, **kwargs):
    return model(x, **kwargs)


def check(make, function=call, x=None, scans=None, remat=None, **kwargs):
    """`scans` is the number of loops that the compiled code must have, if it is given."""
    x = inputs() if x is None else x
    model, twin = (ls.Sequential(make(nnx.Rngs(0)), pack=True, remat=remat) for _ in range(2))
    compiled = ls.jit(function)
    for _ in range(2):
        assert_close(compiled(model, x, **kwargs), function(twin, x, **kwargs))
        assert_close(model, twin)
    if scans is not None:
        assert compiled.lower(model, x, **kwargs).as_text().count("stablehlo.while") == scans
    return model


def gradient(model, x, **kwargs):
    loss, tangent = ls.value_and_grad(square)(model, x, **kwargs)
    return loss, dict(tangent)


class Scale(nnx.Module):
    def __init__(self, factor, function=lambda x, factor: x * factor):
        self.factor, self.function = factor, function

    def __call__(self, x):
        return self.function(x, self.factor)


@pytest.mark.parametrize(
    ("pattern", "scans"), [("AAABAAA", 2), ("AAB" * 4 + "A", 1), ("AB", 0), ("BAAAA", 1)]
)
def test_runs_in_a_mixed_list(pattern, scans):
    make = lambda rngs: [Block(rngs, activation={"A": jnp.tanh, "B": jnp.sin}[c]) for c in pattern]  # noqa: E731
    check(make, scans=scans)
    check(make, gradient)


def test_a_long_pattern_with_dropout():
    def make(rngs):
        return [
            f for _ in range(50) for f in (nnx.Linear(4, 4, rngs=rngs), jnp.cos, nnx.Dropout(0.1, rngs=rngs))
        ]

    assert products(square, check(make, gradient), inputs()) == 1


def test_runs_at_any_nesting():
    def make(rngs):
        return [
            linear(),
            *(ls.Residual(ls.Sequential([Block(rngs) for _ in range(4)], pack=True)) for _ in range(3)),
        ]

    assert products(square, check(make, gradient, x=inputs() / 8), inputs()) == 2


def test_transformer_blocks_with_a_mask():
    def make(rngs):
        attention = lambda: nnx.MultiHeadAttention(2, 4, decode=False, rngs=rngs)  # noqa: E731
        return [ls.Residual(nnx.LayerNorm(4, rngs=rngs), attention()) for _ in range(3)]

    check(make, scans=1, mask=jnp.tril(jnp.ones((5, 5), bool)))


def evaluating(block):
    block.eval()
    return block


def with_rule(slope):
    function = jax.custom_vjp(lambda x: x)
    function.defvjp(lambda x: (x, None), lambda _, g: (slope * g,))
    return function


NEARLY_ALIKE = {
    "activation": lambda r: [Block(r, activation=f) for f in (jnp.tanh, jnp.tanh, nnx.relu, nnx.relu)],
    "rate": lambda r: [Block(r, dropout=rate) for rate in (0.1, 0.1, 0.9, 0.9)],
    "mode": lambda r: [
        f(Block(r, dropout=0.5, norm=nnx.BatchNorm)) for f in (evaluating, evaluating, lambda b: b)
    ],
    "dtype": lambda r: [
        linear(i, param_dtype=d) for i, d in enumerate([jnp.float16] * 2 + [jnp.float32] * 2)
    ],
    "2 and 2.0": lambda r: [Scale(f, lambda x, f: x + isinstance(f, int)) for f in (2, 2, 2.0, 2.0)],
    "1 and True": lambda r: [Scale(f, lambda x, f: x + (f is True)) for f in (1, 1, True, True)],
    "signed zero": lambda r: [
        Scale(f, lambda x, f: x + np.copysign(1, f).item()) for f in (0.0, 0.0, -0.0, -0.0)
    ],
    "dict order": lambda r: [
        Scale(f, lambda x, f: x * next(iter(f.values()))) for f in ({"a": 2, "b": 3}, {"b": 3, "a": 2}) * 2
    ],
    "defaults": lambda r: [lambda x, k=k: x * k for k in (1, 1, 2, 2)],
    "captured values": lambda r: [(lambda c: lambda x: x * c)(k) for k in (1, 2, 3, 4)],
    "captured arrays": lambda r: [(lambda c: lambda x: x * c)(np.full(4, k, "f")) for k in (1, 2, 3, 4)],
    "partials": lambda r: [functools.partial(nnx.leaky_relu, negative_slope=s) for s in (0.1, 0.1, 2.0, 2.0)],
    "bound methods": lambda r: [Scale(k).__call__ for k in (1, 2, 3, 4)],
    "custom rules": lambda r: [f for slope in (1.0, 2.0, 3.0) for f in (Block(r), with_rule(slope))],
}


@pytest.mark.parametrize("name", NEARLY_ALIKE)
def test_layers_that_only_look_alike(name):
    check(NEARLY_ALIKE[name], gradient)


def test_weak_and_strong_parameters():
    class Gain(nnx.Module):
        def __init__(self, value):
            self.gain = nnx.Param(value)

        def __call__(self, x):
            return x * self.gain[...]

    weak, strong = [jnp.asarray(2.0)] * 3, [jnp.float32(2)] * 3
    x = jnp.ones(4, jnp.bfloat16)
    check(lambda r: map(Gain, weak), x=x, scans=1)
    check(lambda r: map(Gain, weak + strong), x=x, scans=2)


def test_per_instance_lambdas_with_equal_captures_are_alike():
    check(lambda r: [f for _ in range(4) for f in (Block(r), (lambda k: lambda x: x * k)(0.5))], scans=1)


class KeepsRngs(nnx.Module):
    def __init__(self, rngs):
        self.rngs, self.linear = rngs, nnx.Linear(4, 4, rngs=rngs)

    def __call__(self, x):
        return self.linear(x) + jax.random.normal(self.rngs.noise(), x.shape)


def sharing(shared, rngs):
    return [ls.Sequential(Block(rngs), shared) for _ in range(4)]


STATEFUL = {
    "own dropout and statistics": lambda r: [Block(r, dropout=0.5, norm=nnx.BatchNorm) for _ in range(5)],
    "one dropout": lambda r: sharing(nnx.Dropout(0.5, rngs=r), r),
    "one batch norm": lambda r: sharing(nnx.BatchNorm(4, rngs=r), r),
    "one sublayer": lambda r: sharing(linear(), r),
    "one layer repeated": lambda r: [Block(r, dropout=0.5)] * 4,
    "shared rngs": lambda r: [KeepsRngs(r) for _ in range(4)],
}


@pytest.mark.parametrize("name", STATEFUL)
@pytest.mark.parametrize("remat", [None, "sqrt"])
def test_state_changes_as_in_the_loop(name, remat):
    model = check(STATEFUL[name], gradient, remat=remat)
    assert all(row.packed for row in ls.explain(model, inputs()).rows)
    assert ls.explain(model, inputs()).rows


def test_rngs_passed_at_the_call():
    def function(model, x):
        rngs = nnx.Rngs(dropout=1)
        return model(x, rngs=rngs), rngs.dropout.count[...]

    model = check(lambda r: [f for _ in range(4) for f in (Block(r), nnx.Dropout(0.5))], function)
    assert products(function, model, inputs()) == 1


@pytest.mark.filterwarnings("ignore:.*sow")
def test_sow():
    class Sower(Block):
        def __call__(self, x):
            self.sow(nnx.Intermediate, "seen", x.mean())
            return super().__call__(x)

    model = check(lambda r: [Sower(r) for _ in range(4)], gradient)
    assert len(model[3].seen.get_value()) == 2


def test_a_key_value_cache():
    def make(rngs):
        layers = [nnx.MultiHeadAttention(2, 4, decode=True, rngs=rngs) for _ in range(3)]
        for layer in layers:
            layer.init_cache((1, 4, 4))
        return layers

    check(make, x=inputs(1, 1, 4), scans=1)


def test_a_closure_that_reads_a_variable_which_the_run_changes():
    class Bump(nnx.Module):
        def __init__(self, counter):
            self.counter = counter

        def __call__(self, x):
            self.counter[...] += 1
            return x

    def make(rngs):
        counter = nnx.Variable(jnp.zeros(()))
        return [f for _ in range(4) for f in (Bump(counter), lambda x: x + counter[...])]

    check(make, scans=1)


def test_a_closure_over_one_layer_of_the_run():
    def make(rngs):
        norms = [nnx.BatchNorm(4, momentum=0.5, rngs=rngs) for _ in range(4)]
        return [f for norm in norms for f in (norm, lambda x: x + 1 + norms[1].mean[...])]

    check(make)


def python_effects():
    total, log, numbers, box, deque = 0, [], itertools.count(), {"n": 0}, collections.deque()
    array = np.zeros(1)

    class Holder:
        count = 0

        def __call__(self, x):
            Holder.count += 1
            return x + Holder.count

    def nonlocal_counter(x):
        nonlocal total
        total += 1
        return x + total

    def in_dict(x):
        box["n"] += 1
        return x + box["n"]

    def in_array(x):
        array[0] += 1
        return x + array.item()

    return {
        "nonlocal": nonlocal_counter,
        "dict": in_dict,
        "array": in_array,
        "class": Holder(),
        "list": lambda x: (log.append(x), x + len(log) + log[0])[1],
        "deque": lambda x: (deque.append(1), x + len(deque))[1],
        "next": lambda x: x + next(numbers),
        "seeded generator": lambda x: x + np.random.default_rng(next(numbers)).normal(),
    }


@pytest.mark.parametrize("name", python_effects())
@pytest.mark.parametrize("as_step", [False, True], ids=["layer", "fold step"])
def test_python_effects_happen_once_per_layer(name, as_step):
    def run(wrap):
        effect, model = python_effects()[name], blocks(4, pack=True)
        if as_step:
            return wrap(lambda m, x: m.differentiable_reduce(x, lambda h, layer: effect(layer(h))))(
                model, inputs()
            )
        return wrap(call)(ls.Sequential([f for block in model for f in (block, effect)], pack=True), inputs())

    assert_close(run(ls.jit), run(lambda f: f))


def test_a_counter_on_the_module_is_written_back():
    class Counting(Block):
        calls = 0

        def __call__(self, x):
            self.calls += 1
            return x * self.calls

    assert [layer.calls for layer in check(lambda r: [Counting(r) for _ in range(3)])] == [2, 2, 2]


def test_a_debug_callback_fires_once_per_layer():
    class Printing(Block):
        def __call__(self, x):
            jax.debug.callback(report, x[0, 0], ordered=True)
            return super().__call__(x)

    seen = []

    def report(value):
        seen.append(float(value))

    model = ls.Sequential([Printing(nnx.Rngs(seed)) for seed in range(4)], pack=True)
    ls.jit(call)(model, inputs())
    jax.effects_barrier()
    model(inputs())
    np.testing.assert_allclose(seen[:4], seen[4:], 1e-5)


def test_a_carry_that_changes_at_first_is_peeled():
    check(lambda r: [Block(r) for _ in range(4)], gradient, x=inputs().astype(jnp.bfloat16), scans=2)
    check(lambda r: [lambda x: jnp.atleast_2d(x) * 2] * 4, x=inputs(4), scans=1)
    check(lambda r: [lambda x: (x[0] * 2, x[1]) if isinstance(x, tuple) else (x, x)] * 4, scans=1)


def test_a_weak_carry_is_not_cast_early():
    check(lambda r: [lambda x: (x // 4).astype(jnp.int8)] * 2, x=jnp.asarray(400))


@pytest.mark.parametrize("extra", [10**15, np.int64(10**15), np.array([10**15]), "text", 0.1, None])
def test_python_and_numpy_values_in_the_carry_stay_what_they_are(extra):
    def function(model, x):
        x, same = model.differentiable_reduce((x, extra), lambda carry, layer: (layer(carry[0]), carry[1]))
        assert same is extra
        return x

    check(lambda r: [Block(r) for _ in range(4)], function, scans=1)


def test_a_python_counter_in_the_carry():
    def function(model, x):
        x, count = model.differentiable_reduce(
            (x, 10**15), lambda c, layer: (layer(c[0]) + c[1] % 10, c[1] + 1)
        )
        return x + (count - 10**15)

    check(lambda r: [Block(r) for _ in range(7)], function, scans=1)


def test_a_dict_carry_keeps_its_order():
    def step(carry, layer):
        first, second = carry.values()
        return {"z": layer(first), "a": first - second}

    function = lambda model, x: list(model.differentiable_reduce({"z": x, "a": 2 * x}, step).values())  # noqa: E731
    check(lambda r: [Block(r) for _ in range(4)], function, scans=1)


def test_a_step_that_knows_layers_by_identity():
    def function(model, x):
        return model.differentiable_reduce(x, lambda h, layer: layer(h) * (2 if layer is model[2] else 1))

    check(lambda r: [Block(r) for _ in range(4)], function)


class TwoStreams(Block):
    def __init__(self, rngs):
        super().__init__(rngs)
        self.side = nnx.Linear(4, 4, rngs=rngs)

    def __call__(self, pair):
        return super().__call__(pair[0]) + pair[1], self.side(pair[0])


LOSSES = {
    "early exit": (Block, lambda m, x: square(m[:5], x), 4),
    "tail": (Block, lambda m, x: square(m[3:], x), 6),
    "every other": (Block, lambda m, x: square(m[::2], x), 6),
    "reversed": (Block, lambda m, x: square(m[:1:-1], x), 4),
    "one layer": (Block, lambda m, x: square(m[3], x), 12),
    "activations": (Block, lambda m, x: m.activations(x)[2].sum(), 8),
    "twice": (Block, lambda m, x: square(m, m[:3](x)), 0),
    "penalty": (
        Block,
        lambda m, x: square(m[:2], x) + sum(map(jnp.linalg.norm, jax.tree.leaves(nnx.state(m)))),
        0,
    ),
    "last side stream": (TwoStreams, lambda m, x: m((x, x))[0].mean(), 2),
}


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("remat", [None, "sqrt"])
def test_functions_that_index_slice_or_traverse(name, remat):
    kind, loss, idle = LOSSES[name]

    def step(model, optimizer, x):
        tangent = ls.grad(loss)(model, x)
        optimizer.update(model, tangent)
        return tangent

    model, twin = (ls.Sequential([kind(nnx.Rngs(seed)) for seed in range(7)], remat=r) for r in (remat, None))
    tx = optax.chain(optax.add_decayed_weights(0.5), optax.sgd(0.01, 0.9))
    packed, looped = (
        ls.jit(step)(model, ls.Optimizer(model, tx), inputs()),
        step(twin, ls.Optimizer(twin, tx), inputs()),
    )
    assert packed.unused == looped.unused
    assert len(looped.unused) == idle
    assert_close(model, twin)


def test_nnx_grad_with_nnx_optimizer():
    def step(model, optimizer, x):
        optimizer.update(model, nnx.grad(square)(model, x))

    model, twin = blocks(4), blocks(4)
    for net, run in ((model, ls.jit(step)), (twin, step)):
        optimizer = nnx.Optimizer(net, optax.sgd(0.1, 0.9), wrt=nnx.Param)
        run(net, optimizer, inputs())
        run(net, optimizer, inputs())
    assert_close(model, twin)


class Shift(nnx.Module):
    def __call__(self, x, shift=0.0):
        return jnp.tanh(x + shift)


FACTORIES = [
    lambda width, rngs: Block(rngs, width),
    lambda width, rngs: Block(rngs, width, dropout=0.3),
    lambda width, rngs: nnx.BatchNorm(width, epsilon=0.5, rngs=rngs),
    lambda width, rngs: Shift(),
]
EDITS = [
    lambda m: None,
    lambda m: m.reverse(),
    lambda m: m.pop(0),
    lambda m: ls.freeze(m[::2]),
    lambda m: m.eval(),
]


@settings(max_examples=12)
@given(
    testing.sequentials(FACTORIES, max_layers=40, widths=[3]),
    st.sampled_from(EDITS),
    st.sampled_from([float, jnp.float32]),
    st.sampled_from([None, None, "layer", "sqrt"]),
)
def test_packed_training_equals_unpacked(pair, edit, dtype, remat):
    def run(pack):
        model = nnx.clone(pair[0]) + [Shift(), Shift()]  # noqa: RUF005
        for _, node in nnx.iter_graph(model):
            if isinstance(node, nnx.Param | nnx.BatchStat):
                node.set_value(node[...].astype(float))
            elif hasattr(node, "pack"):
                node.pack = pack
        model.remat = remat if pack else None
        optimizer = ls.Optimizer(model, optax.chain(optax.add_decayed_weights(0.1), optax.sgd(0.01, 0.9)))

        def step(model, optimizer, x):
            # Without packs, the gradient is eager: compiling 40 unrolled layers would be slow.
            return train_step(model, optimizer, x, shift=0.3)

        run = ls.jit(step) if pack else step
        losses = [run(model, optimizer, pair[1].astype(dtype))]
        edit(model)
        return [*losses, run(model, optimizer, pair[1].astype(dtype))], nnx.state(model)

    with jax.enable_x64(True):
        assert_close(run(True), run(False), 1e-5)
