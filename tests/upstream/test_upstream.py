"""Each of these fails when a part of JAX, Flax or Optax that `layerseq.upstream` leans on has moved."""

import _signal
import copy
import functools
import signal

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import errors, nnx

from layerseq.upstream import control_flow, flax, jaxprs, primitives, traces, xla
from layerseq.upstream import optax as parts
from tests.helpers import assert_close, linear
from tests.helpers import primitives as names_in

X = jnp.array([1.0, 2.0])


def equation(function, *args):
    return jax.make_jaxpr(function)(*args or [X]).eqns[-1]


def test_the_trace_is_told_apart_from_eager_code_and_from_other_levels():
    seen = [traces.trace_id()]
    inner = lambda x: (seen.append(traces.trace_id()), x)[1]  # noqa: E731
    jax.make_jaxpr(lambda x: (inner(x), inner(x), jax.vmap(inner)(x)))(X)
    assert seen[0] != seen[1] == seen[2] != seen[3]
    assert not traces.is_tracing()
    assert jax.jit(lambda x: traces.is_tracing() and traces.is_tracer(x))(X)


def test_a_trace_can_be_resumed_while_jvp_flattens_its_result():
    @jax.tree_util.register_pytree_node_class
    class Doubled:
        def __init__(self, value):
            self.value, self.trace = value, traces.active_trace()

        def tree_flatten(self):
            with traces.resumed(self.trace):
                return [2 * self.value], None

        @classmethod
        def tree_unflatten(cls, _, children):
            return children[0]

    assert_close(jax.jvp(Doubled, [X], [X + 1]), (2 * X, 2 * X + 2))


@pytest.mark.cpu("the options are for the CPU")
def test_xla_takes_the_options_and_none_are_given_inside_a_transform():
    assert xla.compiler_options()
    assert_close(jax.jit(jnp.negative, compiler_options=xla.compiler_options())(X), -X)
    assert jax.jit(xla.compiler_options)() is None


def test_the_quick_type_of_an_array_is_jaxs():
    on_host = jax.device_put(X, X.sharding.with_memory_kind("pinned_host"))
    spread = jax.device_put(X, jax.NamedSharding(jax.make_mesh((2,), ("x",)), jax.P("x")))
    for leaf in (X, jnp.asarray(1.0), 1, np.ones(2), jax.random.key(0), on_host, spread):
        assert traces.typeof(leaf) == jax.typeof(leaf)


def test_fresh_caches_make_jax_trace_again():
    calls = []
    function = jax.checkpoint(lambda x: calls.append(1) or x)
    function(X), function(X)
    with traces.fresh_caches():
        function(X)
    assert len(calls) == 2


def test_the_configuration_is_one_object_for_each_setting():
    plain = traces.configuration()
    with jax.default_matmul_precision("bfloat16"):
        assert traces.configuration() is not plain
    assert traces.configuration() is plain


def test_what_flax_keeps_in_a_module_and_in_a_variable():
    assert vars(nnx.Module()).keys() == flax.BOOKKEEPING
    assert dict(flax.flags_of(vars(linear())[flax.DATA_FLAGS])).items() >= {
        ("kernel", True),
        ("dtype", False),
    }
    variable = nnx.Param(1, note="a")
    assert len(nnx.Variable.__slots__) == 3
    assert (flax.value_of(variable), flax.metadata_of(variable)) == (1, variable.get_metadata())
    flax.set_value(variable, 2), flax.set_metadata(variable, flax.metadata_of(variable) | {"note": "b"})
    assert (variable.get_value(), variable.note) == (2, "b")
    assert flax.is_mutable_array(nnx.Param(X, hijax=True))
    assert not flax.is_mutable_array(variable)


@pytest.mark.parametrize("make", [linear, lambda: nnx.Param(1)])
def test_a_node_can_be_tied_to_another_trace_and_back(make):
    node = make()

    def inside():
        before = flax.ties_of(node)
        with pytest.raises(errors.TraceContextError):
            flax.require_writable(node)
        flax.tie(node, flax.present_ties())
        flax.require_writable(node)
        flax.tie(node, before)

    jax.eval_shape(inside)
    flax.require_writable(node)


def test_the_parameters_that_hold_custom_rules():
    reverse = jax.custom_vjp(lambda x: x)
    reverse.defvjp(lambda x: (x, None), lambda _, g: (g,))
    for call in (equation(nnx.relu), equation(reverse)):
        rest = call.params.keys() - set(jaxprs.CUSTOM_RULES[call.primitive.name])
        assert rest == {"call_jaxpr", "num_consts", "symbolic_zeros"}
        assert jaxprs.is_jaxpr(jaxprs.called_by(call))


def test_the_names_of_primitives():
    known = {p.name for p in vars(jax.lax).values() if isinstance(p, jax.extend.core.Primitive)}
    assert known >= jaxprs.ELEMENTWISE | jaxprs.PRODUCTS
    function = lambda x: jax.lax.stop_gradient(jnp.stack(jnp.unstack(x)))  # noqa: E731
    assert names_in(jax.make_jaxpr(function)(X)) == ["unstack", "stack", "stop_gradient"]
    draw = lambda impl: jax.make_jaxpr(jax.random.normal)(jax.random.key(0, impl=impl))  # noqa: E731
    assert [jaxprs.contains(draw(i), jaxprs.draws_from_one_key) for i in ("rbg", "threefry2x32")] == [
        True,
        False,
    ]


def test_a_scope_keeps_its_class_through_a_replay():
    class Name(str):
        pass

    original = equation(jax.named_scope(Name("a"))(jnp.sin))
    replayed = equation(lambda x: jaxprs.bind(original, [x]))
    assert jaxprs.scopes_of(replayed, Name) == ("a",)
    assert replayed.ctx == original.ctx == equation(jnp.cos).ctx


def test_weak_types_and_own_constants():
    assert jaxprs.with_weak_type(X, jax.typeof(1.0)).weak_type
    constant = np.ones(2, np.float32)
    jaxpr = jaxprs.with_own_constants(jax.make_jaxpr(lambda x: x * constant)(X))
    constant[:] = 0
    assert_close(jaxprs.evaluate(jaxpr, [X]), [X])


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: jax.lax.scan(lambda c, row: (c * y + row, c), x, jnp.stack([x, y]), reverse=True),
        lambda x, y: jax.lax.while_loop(lambda c: c[0] < 9 * y[0], lambda c: c + y, x),
        lambda x, y: jax.lax.cond(x[0] > 0, lambda: x * y, lambda: x - y),
        jax.checkpoint(lambda x, y: x * y),
        jax.jit(lambda x, y: x * y),
    ],
)
def test_control_flow_can_be_rebuilt(function):
    jaxpr = jax.make_jaxpr(function)(X, 2 * X)
    *before, last = jaxpr.eqns
    known = dict(zip(jaxprs.Body.of(jaxpr).invars, (X, 2 * X), strict=True))
    read = lambda e: [a.val if hasattr(a, "val") else known[a] for a in e.invars]  # noqa: E731
    for step in before:
        known.update(zip(step.outvars, jaxprs.bind(step, read(step)), strict=True))
    evaluate = lambda body, values: jax.core.eval_jaxpr(getattr(body, "jaxpr", body), [], *values)  # noqa: E731
    bodies = [functools.partial(evaluate, body) for body in control_flow.bodies_of(last)]
    assert_close(control_flow.with_bodies(last, bodies, read(last)), jax.tree.leaves(function(X, 2 * X)))


def test_the_gate_survives_differentiation_and_vmap():
    gradient = jax.vmap(jax.grad(lambda x, chosen: primitives.gate(x, chosen) * 3))
    assert "layerseq_gate" in names_in(jax.make_jaxpr(gradient)(X, X > 1))
    assert jax.jit(gradient)(X, X > 1).tolist() == [3, 3]


def test_the_alarm_sounds_in_compiled_code_only_when_set():
    function = jax.jit(jax.vmap(lambda x: primitives.alarm_p.bind(x > 2, x, error=ValueError)))
    with primitives.diverted([ValueError]) as errors:
        jax.block_until_ready((function(X), function(2 * X)))
    assert [error.args for error in errors] == [(4,)]


def test_the_parts_of_a_transformation_can_be_read():
    assert parts.names(optax.adam(0.1)) == ["init_empty_state", "scale", "scale_by_adam"]
    assert parts.is_uniform(optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(lambda count: 0.1)))
    assert not parts.is_uniform(optax.adamw(0.1, mask=lambda parameters: parameters))


def test_the_function_under_jit_is_found_also_in_a_copy():
    jitted = jax.jit(abs)
    assert traces.jitted_function(jitted) is abs
    assert traces.jitted_function(copy.copy(jitted)) is abs


def test_the_table_of_a_node_is_the_one_that_flax_reads():
    layer = linear()
    flax.table_of(layer)["note"] = "module"
    flax.table_of(layer.kernel)["note"] = "variable"
    assert (layer.note, layer.kernel.get_metadata("note"), flax.table_of(3)) == ("module", "variable", {})


@pytest.mark.parametrize("flatten", [nnx.split, jax.tree.flatten, jax.tree.flatten_with_path])
def test_a_pytree_is_told_before_it_is_taken_apart(flatten):
    told = []

    class Listening(flax.SeesFlattening, nnx.Pytree):
        def _before_flattening(self):
            told.append(self)

    flatten(node := Listening())
    assert node in told


def test_flax_shows_the_arguments_of_a_cached_partial_until_it_is_ended():
    def ask(model):
        return [flax.ends_cached_partial(arguments) for arguments in ([X, linear()], [model], [model])]

    assert nnx.cached_partial(ask, linear())() == [False, True, False]


def test_a_jaxpr_without_its_constants_takes_them_as_inputs():
    closed = jax.make_jaxpr(lambda x: x * np.arange(2.0))(X)
    apart = closed.replace(consts=None) if closed.jaxpr is closed else closed.jaxpr
    (output,) = jaxprs.Body.of(apart).interpret([*closed.consts, X], jaxprs.bind)
    assert (len(closed.consts), output.tolist()) == (1, [0, 2])


def test_the_module_under_signal_reads_and_sets_the_same_handlers():
    def handler(number, frame):
        pass

    before = _signal.getsignal(signal.SIGINT)
    assert before is signal.getsignal(signal.SIGINT)
    try:
        _signal.signal(signal.SIGINT, handler)
        assert signal.getsignal(signal.SIGINT) is handler
    finally:
        signal.signal(signal.SIGINT, before)
