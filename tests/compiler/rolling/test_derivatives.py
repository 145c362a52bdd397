"""A rolled loop has the derivatives and the effects of the eager one."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.experimental import io_callback
from jax.experimental import pallas as pl
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import layerseq as ls
from layerseq.compiler.rolling.tokens import Tokens
from tests.helpers import assert_close

DEPTH = 6
X = jnp.linspace(-1, 1, 6).reshape(2, 3)
PADDED = X.at[0].set(0)
NUMBER = jax.ShapeDtypeStruct((), jnp.float32)


def stack(depth=DEPTH, after=None):
    layers = [nnx.Linear(3, 3, bias_init=nnx.initializers.ones, rngs=nnx.Rngs(i)) for i in range(depth)]
    if after:
        return ls.Sequential([ls.Sequential(layer, after) for layer in layers])
    return ls.Sequential(layers)


def eager(function):
    return function


def total(model, x=X):
    return model(x).sum()


def gradient(model):
    return dict(ls.grad(total)(model))


def products(function, *arguments):
    return jax.jit(function).lower(*arguments).as_text().count("dot_general")


def compiled_products(function, model):
    return ls.jit(function).lower(model).as_text().count("dot_general")


def normed(model, x):
    for layer in model:
        x = x + layer(x / (1 + jnp.linalg.norm(x, axis=1, keepdims=True)))
    return x.sum()


def ones(model):
    return {path: jnp.ones_like(value) for path, value in ls.parameters(model).items()}


WRAPPERS = {
    "plain": normed,
    "remat": nnx.remat(normed),
    "cond": lambda model, x: jax.lax.cond(x.sum() > -9, lambda: normed(model, x), lambda: 0.0),
    "scan": lambda model, x: jax.lax.scan(lambda c, _: (c + normed(model, x), None), 0.0, length=2)[0],
}


@pytest.mark.parametrize("name", WRAPPERS)
def test_a_constant_first_carry_has_no_tangent(name):
    def slope(model):
        return ls.jvp(WRAPPERS[name], model, ones(model), PADDED)[1]

    expected = slope(stack())
    assert np.isfinite(expected)
    assert_close(ls.jit(slope)(stack()), expected, 1e-4)


def test_a_second_derivative_stays_finite():
    def curvature(model):
        return ls.jvp(lambda model: dict(ls.grad(normed)(model, PADDED)), model, ones(model))[1]

    expected = curvature(stack())
    assert all(np.isfinite(value).all() for value in expected.values())
    assert_close(ls.jit(curvature)(stack()), expected, 1e-3)


def test_an_output_that_the_caller_ignores_has_no_cotangent():
    def sizes(model, x):
        found = []
        for position, layer in enumerate(model):
            x = layer(x)
            found.append(jnp.sqrt(jnp.sum(x * x) * float(position != 3)))
        return found

    def slope(wrap):
        return jax.grad(lambda x: wrap(sizes)(stack(), x)[-1])(X)

    assert np.isfinite(slope(eager)).all()
    assert_close(slope(ls.jit), slope(eager), 1e-4)


def test_a_chain_is_scanned_under_every_derivative():
    def chain(weights, x):
        for weight in weights:
            x = jnp.tanh(x @ weight)
        return x.sum()

    def counts(depth):
        model = stack(depth)
        weights = [layer.kernel[...] for layer in model]
        return [
            compiled_products(lambda m: ls.jvp(total, m, ones(m)), model),
            compiled_products(lambda m: ls.jvp(gradient, m, ones(m)), model),
            products(jax.grad(lambda x: ls.jit(total)(model, x)), X),
            products(jax.grad(ls.jit(chain)), weights, X),
        ]

    assert counts(8) == counts(12)


def test_running_statistics_are_scanned_under_a_nested_derivative():
    def count(depth):
        model = ls.Sequential(
            [f for layer in stack(depth) for f in (layer, nnx.BatchNorm(3, rngs=nnx.Rngs(0)))]
        )
        nested = compiled_products(nnx.remat(gradient), model)
        return nested, products(lambda model: ls.jit(total)(model), model)

    assert count(8) == count(12)


def test_an_auxiliary_result_that_the_caller_ignores_has_no_cotangent():
    def loss(model, x):
        sizes = []
        for position, layer in enumerate(model):
            x = layer(x)
            sizes.append(jnp.sqrt(jnp.sum(x * x) * float(position != 3)))
        return x.sum(), sizes

    def slope(model):
        return jax.grad(lambda x: ls.grad(loss, has_aux=True)(model, x)[1][-1])(X)

    assert np.isfinite(slope(stack())).all()
    assert_close(ls.jit(slope)(stack()), slope(stack()), 1e-4)


def test_an_ignored_output_of_a_call_is_unused():
    def block(layer, head, x):
        return layer(x), jnp.linalg.solve(head.kernel[...], x.T).sum()

    def loss(model):
        x, extras = X, []
        for layer, head in zip(*model, strict=True):
            x, extra = nnx.remat(block)(layer, head, x)
            extras.append(extra)
        return x.sum() + extras[1] + extras[-1]

    model = nnx.List([stack(), stack()])
    assert ls.jit(ls.grad(loss))(model).unused == ls.grad(loss)(model).unused


def with_backward(effect):
    function = jax.custom_vjp(lambda x: x)
    function.defvjp(lambda x: (x, None), lambda _, g: (g + effect(),))
    return function


CALLBACKS = {
    "io": lambda count: lambda x: x + io_callback(count, NUMBER),
    "pure": lambda count: lambda x: x + jax.pure_callback(count, NUMBER, x[0, 0] * 0 > 1),
    "in jit": lambda count: jax.jit(lambda x: x + io_callback(count, NUMBER)),
    "debug": lambda count: lambda x: (jax.debug.callback(count), x)[1],
    "in a rule": lambda count: with_backward(lambda: io_callback(count, NUMBER)),
}


@pytest.mark.parametrize("name", CALLBACKS)
def test_a_callback_runs_once_for_each_layer(name):
    calls = itertools.count()

    def count(*_):
        next(calls)
        return np.float32(1)

    jax.block_until_ready(ls.jit(ls.value_and_grad(total))(stack(after=CALLBACKS[name](count))))
    jax.effects_barrier()
    assert next(calls) == DEPTH


def accumulating(start):
    def layer(x):
        reference = jax.new_ref(start(x))
        reference[...] += x
        return jnp.tanh(reference[...])

    return layer


@pytest.mark.parametrize("start", [jnp.ones_like, jnp.sin])
@pytest.mark.parametrize("function", [total, gradient])
def test_a_reference_in_each_layer(start, function):
    model = stack(after=accumulating(start))
    assert_close(ls.jit(function)(model), function(model), 1e-4)


def test_captured_references_with_equal_contents_stay_apart():
    references = [jax.new_ref(jnp.zeros(3)) for _ in range(DEPTH)]

    def record(model):
        x = X
        for layer, reference in zip(model, references, strict=True):
            x = layer(x)
            reference[...] += x[0]
        return x

    ls.jit(record)(stack())
    assert_close(
        [reference[...] for reference in references], [x[0] for x in stack().activations(X)][-DEPTH:]
    )


@pytest.mark.parametrize("callback", [io_callback, jax.pure_callback])
def test_explain_names_the_effect(callback):
    def draw():
        return np.float32(1)

    [row] = ls.explain(stack(after=lambda x: x + callback(draw, NUMBER)), X).rows
    assert (row.packed, row.fix) == (False, None)
    assert callback.__name__ in row.reason


class Settings:
    slope = 1.0


@jax.custom_jvp
def by_attribute(x):
    return x


by_attribute.defjvps(lambda t, y, x: t * Settings.slope)


def scaled_by_attribute(model):
    x = X
    for depth, layer in enumerate(model):
        Settings.slope = 1.0 + depth
        x = by_attribute(layer(x))
    return x.sum()


def scaled_by_forward(model):
    x = X
    for depth, layer in enumerate(model):
        function = jax.custom_vjp(lambda x: x)
        function.defvjp(lambda x: (x, 1.0 + depth), lambda slope, g: (slope * g,))  # noqa: B023
        x = function(layer(x))
    return x.sum()


def scaled_by_function(model):
    x = X
    for layer, slope in zip(model, itertools.cycle([jnp.sin, jnp.cos])):
        function = jax.custom_jvp(lambda x: x)
        function.defjvps(lambda t, y, x: t * slope(x))  # noqa: B023
        x = function(layer(x))
    return x.sum()


def scaled_by_argument(model):
    function = jax.custom_jvp(lambda box, x: x, nondiff_argnums=(0,))
    function.defjvp(lambda box, primals, tangents: (primals[0], tangents[0] * box.slope))
    x, box = X, Settings()
    for depth, layer in enumerate(model):
        box.slope = 1.0 + depth
        x = function(box, layer(x))
    return x.sum()


@pytest.mark.parametrize(
    "loss", [scaled_by_attribute, scaled_by_forward, scaled_by_function, scaled_by_argument]
)
def test_a_rule_sees_its_loop_variable(loss):
    assert_close(dict(ls.jit(ls.grad(loss))(stack())), dict(ls.grad(loss)(stack())), 1e-4)


def test_a_late_rule_is_still_scanned_and_python_writes_happen_once():
    log = []

    def loss(model):
        log.append(None)
        return scaled_by_forward(model)

    step = ls.jit(lambda model: dict(ls.grad(loss)(model)))
    step(stack())
    assert len(log) == 1
    counts = [compiled_products(ls.grad(scaled_by_forward), stack(depth)) for depth in (8, 12)]
    assert counts[0] == counts[1]


@jax.custom_jvp
def doubled(x):
    return x


doubled.defjvp(lambda primals, tangents, slope=2.0: (doubled(*primals), jnp.multiply(slope, *tangents)))


@pytest.mark.parametrize("function", [jax.nn.relu, jax.nn.softplus, jax.scipy.special.logit, doubled])
def test_a_rule_of_code_alone_need_not_run_early(function):
    tokens = Tokens()
    tokens.jaxpr(jax.make_jaxpr(function)(X), 1)
    assert not tokens.has_open_rule
    assert bool(tokens.user_objects) == (function is doubled)


def halve(source, target):
    target[...] = source[...] / 2


def with_settings(name):
    mesh = jax.make_mesh((1,), ("a",), axis_types=(AxisType.Auto,))
    spec, block = PartitionSpec("a"), lambda: pl.BlockSpec((1, 3), lambda i: (i, 0))
    return {
        "constraint": lambda x: jax.lax.with_sharding_constraint(x, NamedSharding(mesh, spec)),
        "shards": lambda x: jax.shard_map(lambda y: y / 2, mesh=mesh, in_specs=spec, out_specs=spec)(x),
        "policy": lambda x: jax.checkpoint(
            lambda y: y / 2, policy=jax.checkpoint_policies.save_only_these_names("y")
        )(x),
        "kernel": lambda x: pl.pallas_call(
            halve,
            jax.ShapeDtypeStruct(x.shape, x.dtype),
            grid=2,
            in_specs=[block()],
            out_specs=block(),
            interpret=True,
        )(x),
    }[name]


@pytest.mark.parametrize("name", ["constraint", "shards", "policy", "kernel"])
def test_layers_with_equal_settings_are_packed(name):
    model = stack(after=with_settings(name))
    assert_close(ls.jit(total)(model), total(model), 1e-4)
    assert compiled_products(total, model) <= 2
    assert any(row.packed for row in ls.explain(model, X).rows)


@pytest.mark.skipif(not hasattr(jax.config, "jax_custom_jvp3"), reason="JAX 0.12 has this flag")
def test_upgraded_custom_rules():
    jax.config.update("jax_custom_jvp3", True)
    try:
        model = stack(after=jax.nn.relu)
        assert_close(ls.jit(gradient)(model), gradient(model), 1e-4)
        assert compiled_products(total, model) == 1
        assert compiled_products(gradient, model) <= 3
        for loss in (scaled_by_attribute, scaled_by_function, scaled_by_argument):
            test_a_rule_sees_its_loop_variable(loss)
    finally:
        jax.config.update("jax_custom_jvp3", False)


def test_tokens_list_what_a_jaxpr_keeps_alive():
    table, report = jnp.ones((50, 3)), lambda x: None

    def function(x):
        jax.debug.callback(report, x)
        return jax.jit(lambda x: x @ table.T)(x)

    tokens = Tokens()
    tokens.jaxpr(jax.make_jaxpr(function)(X), 0)
    assert tokens.constant_bytes == table.nbytes
    assert report in tokens.user_objects
