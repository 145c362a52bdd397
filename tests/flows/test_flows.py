import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from flax import nnx
from numpyro import distributions as dist

import layerseq as ls
from layerseq import flows
from tests.helpers import assert_close, inputs, linear, primitives, products


class Sinh:
    """A user's own layer, which is no module."""

    def __call__(self, x):
        return jnp.sinh(x)

    def forward_and_log_det(self, x):
        return jnp.sinh(x), jnp.log(jnp.cosh(x)).sum(-1)

    def inverse_and_log_det(self, y):
        return jnp.arcsinh(y), -0.5 * jnp.log1p(y**2).sum(-1)


def affine():
    layer = flows.Affine(3)
    ls.move(layer, along={"shift": np.array([1.0, 2, 3]), "log_scale": np.array([0.5, -0.2, 0.1])})
    return layer


def coupling(seed=0):
    return flows.Coupling(np.arange(3) != seed % 3, ls.Sequential(linear(seed, 3, 6), jnp.tanh))


LAYERS = {
    "Cumsum": flows.Cumsum,
    "Affine": affine,
    "Coupling": coupling,
    "Permute": lambda: flows.Permute([1, 2, 0]),
    "Inverse": lambda: flows.Inverse(ls.Sequential(coupling(), affine())),
    "own": Sinh,
    "empty": ls.Sequential,
    "chain": lambda: ls.Sequential(
        coupling(), ls.Sequential(flows.Cumsum(), Sinh()), flows.Permute([2, 0, 1]), affine()
    ),
}


@pytest.mark.parametrize("name", LAYERS)
def test_round_trip_and_log_determinant(name):
    layer, x = LAYERS[name](), inputs(4, 3) / 2
    y, log_det = flows.forward(layer, x)
    expected = jnp.linalg.slogdet(jax.vmap(jax.jacobian(layer))(x))[1]
    assert_close((y, log_det), (layer(x), expected))
    assert_close(flows.inverse(layer, y), (x, -expected), 1e-4)
    assert_close(flows.forward(layer, x[0].tolist()), (y[0], log_det[0]))


def test_the_conventions_of_coupling_and_permute():
    layer = flows.Coupling([True, False], lambda x: jnp.array([9.0, x.sum(), 9.0, np.log(2)]))
    assert_close(layer(jnp.array([3.0, 5.0])), jnp.array([3.0, 13.0]))
    assert flows.Permute([1, 2, 0])([10, 20, 30]).tolist() == [20, 30, 10]


def walk(start=2.0, scale=0.5, steps=5):
    return flows.Flow(
        flows.Join(dist.Normal(0.0, start), dist.Normal(jnp.zeros(steps), scale)),
        ls.Sequential(flows.Cumsum()),
    )


COVARIANCE = 4 + 0.25 * np.minimum.outer(np.arange(6), np.arange(6))


def test_a_random_walk_matches_scipy_and_numpyro():
    y = np.asarray(walk().sample(jax.random.key(1), (2, 4)), np.float64)
    np.testing.assert_allclose(
        walk().log_prob(y), scipy.stats.multivariate_normal(cov=COVARIANCE).logpdf(y), 0, 1e-5
    )
    np.testing.assert_allclose(
        walk(0.5).log_prob(y[0] / 4), dist.GaussianRandomWalk(0.5, 6).log_prob(y[0] / 4), 0, 1e-5
    )


def test_samples_have_the_covariance_of_the_walk():
    samples = np.asarray(walk().sample(jax.random.key(0), (200_000,)))
    np.testing.assert_allclose(np.cov(samples.T), COVARIANCE, atol=0.06)


def test_log_prob_holds_no_random_operation():
    def random_operations(function, argument):
        return [name for name in primitives(jax.make_jaxpr(function)(argument)) if "random" in name]

    assert random_operations(walk().sample, jax.random.key(0))
    assert not random_operations(walk().log_prob, jnp.ones(6))


def test_join_takes_vector_events_and_flows_and_works_under_jit():
    join = flows.Join(dist.MultivariateNormal(jnp.zeros(2), 2 * jnp.eye(2)), dist.Exponential(2.0), walk())
    y = np.asarray(join.sample(jax.random.key(0), 3))
    normal = scipy.stats.multivariate_normal
    expected = (
        normal(cov=2 * np.eye(2)).logpdf(y[:, :2])
        + np.log(2)
        - 2 * y[:, 2]
        + normal(cov=COVARIANCE).logpdf(y[:, 3:])
    )
    for wrap in (ls.jit, nnx.jit):
        np.testing.assert_allclose(wrap(lambda join, y: join.log_prob(y))(join, y), expected, 1e-5)


def test_a_long_chain_packs_in_both_directions():
    flow = flows.Flow(dist.Normal(jnp.zeros(3), 1.0), ls.Sequential([coupling(seed) for seed in range(12)]))
    loss = lambda flow, y: -flow.log_prob(y).mean()  # noqa: E731
    assert (
        products(loss, flow, inputs(4, 3))
        == products(lambda flow, key: flow.sample(key), flow, jax.random.key(0))
        == 1
    )
    assert_close(ls.jit(ls.grad(loss))(flow, inputs(4, 3) / 9), ls.grad(loss)(flow, inputs(4, 3) / 9))


def test_errors_name_their_cause():
    with pytest.raises(TypeError, match=r"layer 'tail/1' \(Linear\) is not invertible"):
        flows.inverse(ls.Sequential({"tail": ls.Sequential(flows.Cumsum(), linear())}), inputs())
    with pytest.raises(TypeError, match="Residual is not invertible"):
        flows.Inverse(ls.Residual(flows.Cumsum()))
    for wrong, message in [
        (lambda: walk().log_prob(jnp.ones(5)), "expected 6 values"),
        (lambda: flows.Affine(1)(jnp.ones(3)), "expected 1 features"),
        (lambda: flows.Permute([0, 0]), "each of 0 to n - 1 once"),
        (lambda: flows.Join(dist.Normal(jnp.zeros((2, 2)), 1.0)), "scalar or a vector"),
        (lambda: flows.Coupling([True, False], lambda x: x)(jnp.ones(2)), "must give 4 features"),
    ]:
        with pytest.raises(ValueError, match=message):
            wrong()
