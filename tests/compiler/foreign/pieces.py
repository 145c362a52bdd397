"""Code that layerseq did not write, to be put inside layers.

A piece takes a float, and gives a function from a vector to a like one. Each primitive of JAX that holds a
jaxpr, and that runs on a CPU, has a piece with the float in that jaxpr.
"""

import dataclasses
import functools
from collections.abc import Callable

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import lineax
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
import optimistix
from flax import nnx
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import checkify, hijax, jet, ode, scheduling_groups, sparse, xla_metadata
from jax.experimental import compute_on as computing
from jax.experimental import pallas as pl
from jax.experimental.custom_partitioning import custom_partitioning
from jax.extend import linear_util
from jax.extend.core import Primitive, primitives
from jax.interpreters import ad, batching, mlir
from jax.sharding import Mesh, PartitionSpec

IS_OLD_JAX = jax.__version__.startswith("0.10.")


@dataclasses.dataclass
class Piece:
    make: Callable
    primitive: str | None  # what its jaxpr must have
    can_vmap: bool  # whether JAX itself can


PIECES = {}


def piece(primitive=None, can_vmap=True):
    def register(make):
        PIECES[make.__name__] = Piece(make, primitive, can_vmap)
        return make

    return register


def as_gain(function):
    """For a function that has no derivative."""
    return lambda v: v * lax.stop_gradient(function(lax.stop_gradient(v)))


def positive_matrix(v, c):
    return jnp.outer(v, v) + (1 + c) * jnp.eye(len(v))


# Calls and control flow


@piece("jit")
def jit(c):
    return jax.jit(lambda v: jnp.sin(c * v))


@piece("jit")
def jit_inside_and_outside_a_rule(c):
    helper = jax.jit(lambda v: jnp.round(v / c) * c)
    through = jax.custom_vjp(lambda v: helper(v))
    through.defvjp(lambda v: (helper(v), None), lambda _, g: (g,))
    return lambda v: through(3 * v) + helper(5 * v)


@piece()
def closed_call(c):
    def call(v):
        jaxpr = jax.make_jaxpr(lambda v: jnp.sin(c * v))(v)
        if not IS_OLD_JAX:
            return primitives.closed_call_p.bind(v, call_jaxpr=jaxpr)[0]
        function = linear_util.wrap_init(lambda v: [jnp.sin(c * v)], debug_info=jaxpr.jaxpr.debug_info)
        return primitives.closed_call_p.bind(v, subfuns=(function,))[0]

    return call


@piece("scan")
def scan(c):
    return lambda v: lax.scan(lambda carry, item: (c * carry + item, jnp.sin(carry)), 0.1, v, reverse=True)[1]


@piece("scan")
def scan_of_nothing(c):
    return lambda v: c * lax.scan(lambda carry, item: (carry * c, item), v, jnp.zeros((0, 2)))[0]


@piece("scan")
def fori_loop(c):
    return lambda v: lax.fori_loop(0, 3, lambda i, v: jnp.sin(c * v + i), v, unroll=2)


@piece("scan")
def map_in_batches(c):
    return lambda v: lax.map(lambda item: jnp.sin(c * item), v, batch_size=2)


@piece()
def associative_scan(c):
    return lambda v: lax.associative_scan(lambda a, b: a + b + c * a * b, v)


@piece("while")
def while_loop(c):
    def root(v):
        square = 2 + v.sum() ** 2
        return lax.while_loop(
            lambda z: abs(z * z - square) > 0.01 * c, lambda z: (z + square / z) / 2, square
        )

    return as_gain(lambda v: c * root(v))


@piece("while")
def while_loop_with_a_loop_inside(c):
    def body(state):
        count, v = state
        for _ in range(20):
            v = jnp.sin(c * v) + 0.5
        return count + 1, v

    return as_gain(lambda v: lax.while_loop(lambda state: state[0] < 2 + (v[0] > 0), body, (0, v))[1])


@piece("cond")
def cond(c):
    return lambda v: lax.cond(v[0] > 0, lambda: c * v, lambda: jnp.sin(v) - c)


@piece("cond")
def switch(c):
    return lambda v: lax.switch(jnp.argmax(v), [lambda v: c * v, lambda v: v + c, jnp.sin], v)


@piece("cond")
def platform_dependent(c):
    return lambda v: lax.platform_dependent(v, cpu=lambda v: c * v, default=lambda v: jnp.sin(c * v))


@piece()
def checkpoint(c):
    return jax.checkpoint(lambda v: jnp.sin(c * jnp.sin(v)))


@piece()
def checkpoint_with_a_policy(c):
    def function(v):
        return jnp.sin(c * checkpoint_name(jnp.sin(v), "kept"))

    return jax.checkpoint(function, policy=jax.checkpoint_policies.save_only_these_names("kept"))


@piece("jit")
def jit_with_a_token(c):
    function = jax.jit(lambda token, v: (lax.after_all(token), jnp.cos(c * v)))
    return as_gain(lambda v: function(lax.create_token(), v)[1])


@piece("scan")
def scan_with_a_key(c):
    def step(key, item):
        key, own = jax.random.split(key)
        return key, item * jax.random.bernoulli(own, c) + c * jax.random.gamma(own, 2.0)

    return lambda v: lax.scan(step, jax.random.key(0), v)[1]


@piece("scan")
def scan_with_a_reference(c):
    def function(v):
        total = jax.new_ref(jnp.zeros_like(v))

        def step(_, item):
            total[...] = c * total[...] + item
            return None, None

        lax.scan(step, None, v)
        return total[...]

    return function


# Custom rules


@piece("custom_jvp_call")
def custom_jvp(c):
    function = jax.custom_jvp(lambda v: jnp.sin(c * v))
    function.defjvp(lambda primals, tangents: (function(*primals), c * tangents[0]))
    return function


@piece("custom_vjp_call")
def custom_vjp(c):
    function = jax.custom_vjp(lambda v: jnp.sin(c * v))
    function.defvjp(lambda v: (function(v), v), lambda v, g: (jnp.clip(g * v, -c, c),))
    return function


@piece("custom_vjp_call")
def custom_vjp_with_a_lean_forward(c):
    """Under a checkpoint, its derivative has the primitive `remat_opt`."""
    function = jax.custom_vjp(lambda v: jnp.sin(c * v))
    function.defvjp(lambda v: (jnp.sin(c * v), jnp.cos(v)), lambda r, g: (c * r * g,), optimize_remat=True)
    return jax.checkpoint(function)


@piece("custom_vjp_call")
def custom_gradient(c):
    return jax.custom_gradient(lambda v: (c * v**2, lambda g: c * g * v))


@piece("custom_vmap_call")
def custom_vmap(c):
    function = jax.custom_batching.custom_vmap(lambda v: jnp.cos(c * v))
    function.def_vmap(lambda size, is_batched, v: (jnp.cos(c * v), is_batched[0]))
    return as_gain(function)


@piece("linear_call", can_vmap=False)
def linear_call(c):
    return lambda v: jax.custom_derivatives.linear_call(lambda _, v: c * v, lambda _, g: 2 * c * g, (), v)


@piece("custom_linear_solve")
def conjugate_gradients(c):
    return lambda v: jax.scipy.sparse.linalg.cg(lambda u: (1 + c) * u + v * (v @ u), jnp.cos(v), tol=1e-7)[0]


@piece("custom_linear_solve")
def gmres(c):
    return lambda v: jax.scipy.sparse.linalg.gmres(lambda u: (2 + c) * u + v * u[::-1], jnp.cos(v))[0]


@piece("custom_linear_solve")
def solve(c):
    return lambda v: jnp.linalg.solve(positive_matrix(v, c), jnp.cos(v))


@piece()
def custom_root(c):
    def newton(function, start):
        return lax.fori_loop(0, 8, lambda _, z: z - function(z) / (3 * z**2 + 1 + c), start)

    def solve_tangent(linear, y):
        return y / linear(jnp.ones_like(y))

    return lambda v: lax.custom_root(lambda z: z**3 + (1 + c) * z - v, v, newton, solve_tangent)


@piece("custom_vjp_call")
def odeint(c):
    field = jax.jit(lambda y, t: -c * y)
    return lambda v: ode.odeint(field, v, jnp.array([0.0, 1.0]), rtol=1e-6, atol=1e-6)[-1] + field(v, 0.0)


@piece()
def expm(c):
    return lambda v: jax.scipy.linalg.expm(c * jnp.outer(v, jnp.cos(v)))[0]


@piece()
def jacobian(c):
    return lambda v: jnp.diag(jax.hessian(lambda v: jnp.sum(jnp.sin(c * v) * v[::-1]))(v))


@piece()
def taylor_series(c):
    return lambda v: jet.jet(lambda v: jnp.exp(c * v), (v,), ((v, jnp.ones_like(v)),))[1][1]


# Reductions with a function


@piece("reduce")
def reduce(c):
    return lambda v: v * lax.reduce(v, np.float32(0), lambda a, b: a + b + c * a * b, (0,))


@piece("reduce_window")
def reduce_window(c):
    def function(v):
        return lax.reduce_window(v, np.float32(0), lambda a, b: a + b + c * a * b, (2,), (1,), "SAME")

    return as_gain(function)


@piece("reduce_window_max")
def max_pool(c):
    """Its derivative has the primitive `select_and_scatter_add`."""
    return lambda v: lax.reduce_window(c * v, -np.inf, lax.max, (2,), (1,), "SAME")


@piece("scatter")
def scatter_apply(c):
    return as_gain(lambda v: v.at[jnp.array([0, 1])].apply(lambda item: c * item + 1))


@piece("scatter-add")
def scatter_add(c):
    return lambda v: v.at[jnp.array([0, 0])].add(c * v[:2]).at[jnp.argsort(v)].get(fill_value=c, mode="fill")


# Devices and kernels


def one_device():
    return Mesh(jax.devices()[:1], ("only",))


@piece("shard_map")
def shard_map(c):
    def function(v):
        return v + lax.psum(c * v, "only")

    return jax.shard_map(function, mesh=one_device(), in_specs=PartitionSpec(), out_specs=PartitionSpec())


@piece("shard_map")
def pmap(c):
    return lambda v: jax.pmap(lambda v: v + lax.pmean(c * v, "only"), "only", devices=jax.devices()[:1])(
        v[None]
    )[0]


@piece("custom_partitioning", can_vmap=False)
def partitioning(c):
    function = custom_partitioning(lambda v: jnp.cos(c * v))
    function.def_partition(lambda *_: None, sharding_rule="i -> i")
    return as_gain(function)


@piece("pallas_call")
def pallas_call(c):
    def kernel(given, out):
        out[...] = jnp.cos(c * given[...])

    def function(v):
        return pl.pallas_call(kernel, jax.ShapeDtypeStruct(v.shape, v.dtype), interpret=True)(v)

    return as_gain(function)


@piece("run_state", can_vmap=False)
def run_state(c):
    def write(reference):
        reference[...] = jnp.cos(c * reference[...])

    return as_gain(pl.run_state(write))


@piece("composite", can_vmap=False)
def composite(c):
    return as_gain(lax.composite(lambda v: jnp.cos(c * v), name="foreign.cos"))


@piece("compute_on")
def compute_on(c):
    wrap = computing.compute_on2 if IS_OLD_JAX else computing.compute_on
    return wrap(lambda v: jnp.sin(c * v), compute_type="device", out_memory_spaces=jax.memory.Space.Device)


@piece("xla_metadata_call")
def xla_metadata_call(c):
    home = scheduling_groups if IS_OLD_JAX else xla_metadata
    return home.xla_metadata_call(lambda v: jnp.sin(c * v), origin="foreign")


if not IS_OLD_JAX:
    from jax.experimental import overlap

    @piece("program_order")
    def program_order(c):
        return overlap.program_order(lambda v: jnp.sin(c * v), enforce=False)

    @piece("own_call")
    def own_call_primitive(c):
        call = primitives.create_call_primitive("own_call")
        return lambda v: call.bind(v, call_jaxpr=jax.make_jaxpr(lambda v: jnp.sin(c * v))(v))[0]


@piece("call_exported", can_vmap=False)
def exported(c):
    @functools.cache
    def export(shape):
        with jax.core.eval_context():
            return jax.export.export(jax.jit(lambda v: jnp.sin(c * v)))(
                jax.ShapeDtypeStruct(shape, "float32")
            )

    return lambda v: export(v.shape).call(v)


@piece("call_hi_primitive")
def hi_primitive(c):
    class Scaled(hijax.VJPHiPrimitive if IS_OLD_JAX else hijax.HiPrim):
        def __init__(self, kind):
            self.in_avals, self.out_aval, self.params = (kind,), kind, {"scale": c}
            super().__init__()

        def expand(self, v):
            return self.scale * v

        def vjp_fwd(self, nonzeros, v):
            return self(v), None

        def vjp_bwd_retval(self, residuals, g):
            return (self.scale * g,)

        def batch(self, axis, arguments, dimensions):
            return Scaled(jax.typeof(arguments[0]))(*arguments), dimensions[0]

    return lambda v: Scaled(jax.typeof(v))(v)


@piece("pure_callback")
def pure_callback(c):
    def function(v):
        kind = jax.ShapeDtypeStruct(v.shape, v.dtype)
        return jax.pure_callback(lambda v: np.cos(c * np.asarray(v)), kind, v, vmap_method="sequential")

    return as_gain(function)


@piece()
def checked(c):
    def function(v):
        checkify.check(jnp.all(abs(v) < 10 * c), "too large")
        return lax.scan(lambda carry, item: (c * carry + item, carry / c), 0.5, v)[1]

    return lambda v: checkify.checkify(function, errors=checkify.all_checks)(v)[1]


@piece()
def sparse_product(c):
    def function(v):
        positions = np.stack([np.arange(len(v)), np.arange(len(v))[::-1]], 1)
        return sparse.BCOO((c * v, jnp.asarray(positions)), shape=(len(v), len(v))) @ jnp.cos(v)

    return function


# Primitives of other libraries


def linear_primitive(name, apply):
    """A primitive that multiplies each entry by a number. `apply(v, **parameters)` does that."""
    primitive = Primitive(name)
    primitive.def_impl(apply)
    primitive.def_abstract_eval(lambda v, **_: v)
    mlir.register_lowering(primitive, mlir.lower_fun(apply, multiple_results=False))
    ad.deflinear2(primitive, lambda g, _, **parameters: [primitive.bind(g, **parameters)])
    batching.defvectorized(primitive)
    return primitive


KEEPS_A_JAXPR = linear_primitive("keeps_a_jaxpr", lambda v, jaxpr: v * jax.core.eval_jaxpr(jaxpr, [])[0])
KEEPS_AN_OBJECT = linear_primitive("keeps_an_object", lambda v, settings: v * settings.gain)
KEEPS_A_FUNCTION = linear_primitive("keeps_a_function", lambda v, gain: v * gain())


class Settings:
    gain = 1.0


SETTINGS = Settings()


@piece("keeps_a_jaxpr")
def jaxpr_in_a_parameter(c):
    helper = jax.jit(lambda v: jnp.sin(v) + c)
    jaxpr = jax.make_jaxpr(lambda: helper(np.float32(1)))().jaxpr
    return lambda v: KEEPS_A_JAXPR.bind(v, jaxpr=jaxpr) + helper(v[0])


@piece("keeps_an_object")
def one_object_in_a_parameter(c):
    """Both runs have the very same object, which the lowering reads."""
    SETTINGS.gain = c
    return lambda v: KEEPS_AN_OBJECT.bind(v, settings=SETTINGS)


@piece("keeps_a_function")
def one_function_in_a_parameter(c):
    SETTINGS.gain = c
    return lambda v: KEEPS_A_FUNCTION.bind(v, gain=lambda: SETTINGS.gain)


# Equinox and its family


@piece()
def equinox_mlp(c):
    mlp = eqx.nn.MLP("scalar", "scalar", 3, 1, activation=lambda h: jnp.tanh(c * h), key=jax.random.key(0))
    return eqx.filter_jit(lambda v: eqx.filter_vmap(mlp)(v))


@piece()
def equinox_error_if(c):
    return lambda v: c * eqx.error_if(v, jnp.any(abs(v) > 10 * c), "too large")


@piece()
def equinox_custom_vjp(c):
    function = eqx.filter_custom_vjp(lambda v, gain: gain * v)
    function.def_fwd(lambda perturbed, v, gain: (gain * v, None))
    function.def_bwd(lambda residuals, g, perturbed, v, gain: gain**2 * g)
    return lambda v: function(v, c)


def equinox_loop(c, kind):
    def function(v):
        goes_on, step = (
            lambda state: state[0] < 2 + (v[0] > 0),
            lambda state: (state[0] + 1, c * state[1] + v),
        )
        return eqx.internal.while_loop(goes_on, step, (0, v), max_steps=4, kind=kind)[1]

    return function


@piece("while")
def equinox_checkpointed_loop(c):
    return equinox_loop(c, "checkpointed")


@piece()
def equinox_bounded_loop(c):
    return equinox_loop(c, "bounded")


@piece("linear_solve")
def lineax_matrix(c):
    return lambda v: lineax.linear_solve(lineax.MatrixLinearOperator(positive_matrix(v, c)), jnp.cos(v)).value


@piece("linear_solve")
def lineax_function(c):
    def function(v):
        tags = lineax.positive_semidefinite_tag
        operator = lineax.FunctionLinearOperator(lambda u: (1 + c) * u + v * (v @ u), v, tags)
        return lineax.linear_solve(operator, jnp.cos(v), lineax.CG(1e-6, 1e-6), throw=False).value

    return function


@piece()
def optimistix_fixed_point(c):
    def function(v):
        solver = optimistix.FixedPointIteration(1e-6, 1e-6)
        return optimistix.fixed_point(lambda z, v: jnp.tanh(c * z / 2 + v), solver, v, v, throw=False).value

    return function


@piece()
def optimistix_root(c):
    def function(v):
        solver = optimistix.Newton(1e-5, 1e-5)
        return optimistix.root_find(lambda z, _: z**3 + (1 + c) * z - v, solver, v, throw=False).value

    return function


@piece()
def optimistix_least_squares(c):
    def function(v):
        solver = optimistix.GaussNewton(1e-5, 1e-5)
        return optimistix.least_squares(lambda z, v: jnp.sinh(z) + c * z - v, solver, v, v, throw=False).value

    return function


def diffrax_solution(c, solver, **options):
    def function(v):
        term = diffrax.ODETerm(lambda t, y, v: jnp.sin(v) - c * y)
        return diffrax.diffeqsolve(term, solver, 0.0, 1.0, 0.25, v, v, max_steps=16, **options).ys[-1]

    return function


@piece()
def diffrax_explicit(c):
    return diffrax_solution(c, diffrax.Heun())


@piece()
def diffrax_backsolve(c):
    return diffrax_solution(c, diffrax.Euler(), adjoint=diffrax.BacksolveAdjoint())


@piece()
def diffrax_implicit(c):
    return diffrax_solution(c, diffrax.ImplicitEuler(root_finder=optimistix.Newton(1e-5, 1e-5)))


# NumPyro, Optax and Flax


@piece()
def numpyro_densities(c):
    def function(v):
        normal = dist.MultivariateNormal(v, positive_matrix(v, c))
        return v * normal.log_prob(jnp.cos(v)) / 10 + dist.StudentT(3 + c, v).log_prob(c)

    return function


@piece()
def numpyro_samples(c):
    def function(v):
        gamma = dist.Gamma(2 + v, 1 + c).rsample(jax.random.key(0))
        return gamma + c * dist.Poisson(5 * c).sample(jax.random.key(1), v.shape) / 10

    return function


@piece()
def numpyro_model(c):
    def model(v):
        scale = numpyro.sample("scale", dist.LogNormal(0.0, c))
        with numpyro.plate("entries", len(v)):
            return numpyro.sample("entry", dist.Normal(v, scale))

    return lambda v: numpyro.handlers.seed(model, 0)(v)


@piece()
def inner_optax_steps(c):
    def function(v):
        tx = optax.sgd(c / 4, momentum=c)
        z, state = jnp.zeros_like(v), tx.init(v)
        for _ in range(5):
            step, state = tx.update(jax.grad(lambda z: jnp.sum(jnp.cosh(z - v)))(z), state)
            z = optax.apply_updates(z, step)
        return z

    return function


@piece("scan")
def flax_scan(c):
    scanned = nnx.scan(lambda carry, item: (c * carry + item, jnp.sin(carry)))
    return lambda v: scanned(jnp.float32(0.5), v)[1]
