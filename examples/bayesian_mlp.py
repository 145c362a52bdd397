"""Samples an MLP's weights with NumPyro's NUTS, under each of its three chain methods."""

import functools

import common
import jax
import matplotlib.pyplot as plt
import numpy as np
import numpyro
from flax import nnx
from numpyro.distributions import Normal
from numpyro.infer import MCMC, NUTS

import layerseq as ls

CHAINS = 2


def predict(network, weights, x):
    """The output of a copy of the network that has these weights, given by path."""
    copy = nnx.clone(network)
    ls.assign(copy, weights)
    return copy(x)


def regression(network, x, y):
    weights = {
        path: numpyro.sample(path, Normal(0.0, 1.5).expand(array.shape).to_event())
        for path, array in ls.parameters(network).items()
    }
    numpyro.sample("y", Normal(predict(network, weights, x), 0.1), obs=y)


def main():
    options = common.parser(__doc__).parse_args()
    x, y = common.sine_with_a_gap(40)
    network = ls.mlp([1, 12, 1], activation=nnx.tanh, rngs=nnx.Rngs(0))
    each_draw = jax.jit(jax.vmap(functools.partial(predict, network), (0, None)))
    grid, draws = np.linspace(-2.5, 2.5, 200)[:, None], 60 if options.short else 400
    figure, panels = plt.subplots(1, 3, figsize=(11, 3.5), sharey=True)
    for method, axes in zip(["sequential", "vectorized", "parallel"], panels, strict=True):
        sampler = MCMC(
            NUTS(functools.partial(regression, network), max_tree_depth=6 if options.short else 10),
            num_warmup=draws,
            num_samples=draws,
            num_chains=CHAINS,
            chain_method=method,
            jit_model_args=True,
            progress_bar=False,
        )
        sampler.run(jax.random.key(0), x, y)
        fitted, curves = (each_draw(sampler.get_samples(), at) for at in (x, grid))
        print(f"{method}: {len(curves)} draws, error {np.sqrt(np.mean((fitted.mean(0) - y) ** 2)):.3f}")
        common.plot_band(axes, grid, curves.mean(0), curves.std(0))
        axes.plot(x, y, "k.", label="data")
        axes.set(xlabel="x", title=method)
    panels[0].legend()
    common.save_plot(figure, options.out / "bayesian_mlp.png")


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", CHAINS)  # "parallel" needs a device for each chain.
    main()
