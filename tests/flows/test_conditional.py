"""Keywords reach the layers of a flow, and densities are -inf where there are none."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from numpyro import distributions
from scipy import stats

import layerseq as ls
from layerseq import flows
from tests.helpers import assert_close, inputs


class Shift(nnx.Module):
    def __call__(self, x, context):
        return x + context

    def forward_and_log_det(self, x, context):
        return x + context, 0.0

    def inverse_and_log_det(self, y, context):
        return y - context, 0.0


def net(x, context):
    """Shifts by the context, and scales by 2."""
    return jnp.concatenate([jnp.broadcast_to(context, x.shape), jnp.full_like(x, np.log(2))], -1)


def conditional():
    layers = [
        flows.Coupling([False, False], ls.Sequential(net)),
        flows.Affine(2),
        flows.Inverse(ls.Sequential(Shift())),
    ]
    return flows.Flow(distributions.Normal(jnp.zeros(2), 1.0), ls.Sequential([*layers, Shift(), Shift()]))


@pytest.mark.parametrize("wrap", [lambda f: f, ls.jit])
def test_a_conditional_flow_is_the_normal_that_it_should_be(wrap):
    flow, y, context, key = conditional(), inputs(5, 2), inputs(5, 2, seed=1), jax.random.key(0)
    density = wrap(lambda flow, y, c: flow.log_prob(y, context=c))(flow, y, context)
    np.testing.assert_allclose(density, stats.norm(2 * context, 2).logpdf(y).sum(-1), 1e-5)
    drawn = wrap(lambda flow, c: flow.sample(key, 5, context=c))(flow, context)
    assert_close(drawn, 2 * flow.base.sample(key, (5,)) + 2 * context)
    assert_close(
        flows.inverse(flow.transform, flows.forward(flow.transform, y, context=context)[0], context=context)[
            0
        ],
        y,
    )
    assert_close(flow.transform[:2](y, context=context), 2 * y + context)


def test_a_keyword_that_nothing_takes_is_an_error():
    with pytest.raises(TypeError, match="Did you mean 'context'"):
        conditional().log_prob(inputs(5, 2), contxt=1.0)


class Exp(nnx.Module):
    def forward_and_log_det(self, x):
        return jnp.exp(x), x.sum(-1)

    def inverse_and_log_det(self, y):
        return jnp.log(y), -jnp.log(y).sum(-1)


@pytest.mark.parametrize("wrap", [lambda f: f, ls.jit])
@pytest.mark.parametrize(
    ("make", "reference"),
    [
        (lambda: flows.Flow(distributions.Exponential(jnp.ones(2)), flows.Affine(2)), stats.expon()),
        (
            lambda: flows.Flow(distributions.Exponential(jnp.ones(2)).to_event(1), flows.Affine(2)),
            stats.expon(),
        ),
        (
            lambda: flows.Join(distributions.Uniform(0.0, 3.0), distributions.Uniform(0.0, 3.0)),
            stats.uniform(0, 3),
        ),
        (lambda: flows.Flow(distributions.Normal(jnp.zeros(2), 1.0), Exp()), stats.lognorm(1)),
    ],
)
def test_the_density_is_zero_outside_the_support(make, reference, wrap):
    y = np.array([[-1.0, -1], [1, -1], [1, 2]], np.float32)
    np.testing.assert_allclose(wrap(lambda flow: flow.log_prob(y))(make()), reference.logpdf(y).sum(-1), 1e-5)


def test_a_log_normal_base_is_saved_after_it_was_used(tmp_path):
    flow, y = flows.Flow(distributions.LogNormal(jnp.zeros(2), 1.0), flows.Affine(2)), jnp.array([1.0, 2.0])
    flow.log_prob(y), flow.base.transforms[0].inv(y)
    ls.save(tmp_path / "flow", flow)
    np.testing.assert_allclose(ls.load(tmp_path / "flow").log_prob(y), stats.lognorm(1).logpdf(y).sum(), 1e-5)


def test_layers_and_nets_with_kwargs_get_every_keyword():
    class Open(Shift):
        def forward_and_log_det(self, x, **kwargs):
            return x + kwargs["context"], 0.0

        def inverse_and_log_det(self, y, **kwargs):
            return y - kwargs["context"], 0.0

    open_net = flows.Coupling([False, False], lambda x, **kwargs: net(x, kwargs["context"]))
    closed_net = flows.Coupling([False, False], net)
    chain = ls.Sequential(open_net, flows.Inverse(ls.Sequential(Open())), closed_net, Open())
    y, _ = flows.forward(chain, inputs(5, 2), context=3.0, other=None)
    assert_close(y, 4 * inputs(5, 2) + 6)
