"""Fits a flow of 32 coupling layers to two moons, and checks that its density integrates to 1."""

import common
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
from flax import nnx
from numpyro.distributions import Normal
from sklearn.datasets import make_moons

import layerseq as ls
from layerseq import flows


def bounded(terms):
    """Keeps each layer's log-scale small, which keeps a long chain stable."""
    return jnp.concatenate([terms[..., :2], 0.5 * jnp.tanh(terms[..., 2:])], -1)


def coupling(number, rngs):
    net = ls.mlp([2, 32, 32], activation=nnx.gelu, rngs=rngs)
    net += [nnx.gelu, nnx.Linear(32, 4, kernel_init=nnx.initializers.zeros, rngs=rngs), bounded]
    return flows.Coupling([number % 2 == 0, number % 2 == 1], net)


def loss_fn(flow, points):
    return -flow.log_prob(points).mean()


def main():
    options = common.parser(__doc__).parse_args()
    points = make_moons(8192, noise=0.06, random_state=0)[0] - [0.5, 0.25]
    rngs, epochs = nnx.Rngs(0), 2 if options.short else 40
    flow = flows.Flow(Normal(jnp.zeros(2), 1.0), ls.Sequential([coupling(n, rngs) for n in range(32)]))
    rate = optax.cosine_decay_schedule(1e-3, epochs * len(points) // 256)
    tx = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(rate))
    history = ls.fit(flow, loss_fn, (points,), tx, epochs=epochs, batch_size=256)
    print(f"negative log-density: {history['loss'][0]:.2f} -> {history['loss'][-20:].mean():.2f}")

    ticks = np.linspace(-3, 3, 76 if options.short else 301)
    density = np.exp(ls.jit(flows.Flow.log_prob)(flow, np.stack(np.meshgrid(ticks, ticks), -1)))
    integral = density.sum() * (ticks[1] - ticks[0]) ** 2
    print(f"integral of the density: {integral:.3f}")

    figure, panels = plt.subplots(1, 3, figsize=(11, 3), sharex=True, sharey=True)
    panels[0].plot(*points[:2000].T, ".", markersize=2)
    panels[1].pcolormesh(ticks, ticks, density)
    panels[2].plot(*flow.sample(jax.random.key(0), (2000,)).T, ".", markersize=2)
    for axes, title in zip(panels, ["data", f"density (integral {integral:.3f})", "samples"], strict=True):
        axes.set(title=title, xlim=(-2, 2), ylim=(-1.3, 1.3), aspect="equal")
    common.save_plot(figure, options.out / "flow.png")


if __name__ == "__main__":
    main()
