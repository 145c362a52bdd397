"""A conditional neural process that predicts sine waves from any number of context sets."""

import common
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
from flax import nnx
from jax.scipy.stats import norm

import layerseq as ls

WIDTH, TARGETS = 64, 32


class SetEncoder(nnx.Module):
    """Gives the targets that it was asked about, and a summary of one context set."""

    def __init__(self, rngs):
        self.net = ls.mlp([2, WIDTH, WIDTH, WIDTH], rngs=rngs)

    def __call__(self, points, *, targets):
        return targets, self.net(points).sum(-2, keepdims=True) / max(1, points.shape[-2])


def join(outputs):
    """All encoders must speak of the same targets. Each target then gets every summary."""
    targets, summaries = zip(*outputs, strict=True)
    return ls.concat()((ls.agree()(targets), *summaries))


def gaussian(features):
    return features[..., :1], 0.02 + nnx.softplus(features[..., 1:])


def neural_process(sets, rngs):
    encoder = ls.Zip([SetEncoder(rngs) for _ in range(sets)], merge=join)
    return ls.Sequential(encoder, ls.mlp([1 + sets * WIDTH, 128, 128, 128, 2], rngs=rngs), gaussian)


def tasks(random, count, sets, targets):
    """Random waves: context sets of 3, 4, 5... noisy points each, and the wave at the targets."""
    height, phase = random.uniform(0.5, 1.5, (count, 1, 1)), random.uniform(0, 2 * np.pi, (count, 1, 1))

    def wave(x):
        return height * np.sin(1.5 * x + phase)

    places = [random.uniform(-2, 2, (count, 3 + number, 1)) for number in range(sets)]
    contexts = [np.concatenate([x, wave(x) + random.normal(0, 0.1, x.shape)], -1) for x in places]
    return contexts, wave(targets)


@ls.jit
def step(model, optimizer, contexts, targets, y):
    def loss(model):
        return -jnp.mean(norm.logpdf(y, *model(contexts, targets=targets)))

    value, tangent = ls.value_and_grad(loss)(model)
    optimizer.update(model, tangent)
    return -value


def main():
    parser = common.parser(__doc__)
    parser.add_argument("--sets", type=int, default=2, help="the number of context sets (default: 2)")
    options = parser.parse_args()
    if options.sets < 1:
        parser.error("--sets must be at least 1")
    steps, random = 200 if options.short else 4000, np.random.default_rng(0)
    model = neural_process(options.sets, nnx.Rngs(0))
    optimizer = ls.Optimizer(model, optax.adam(optax.cosine_decay_schedule(2e-3, steps)))
    densities = []
    for _ in range(steps):
        targets = random.uniform(-2, 2, (32, TARGETS, 1))
        contexts, y = tasks(random, 32, options.sets, targets)
        densities.append(step(model, optimizer, contexts, targets, y + random.normal(0, 0.1, y.shape)))
    print(f"log-density per target: {np.mean(densities[:20]):.2f} -> {np.mean(densities[-20:]):.2f}")

    grid = np.tile(np.linspace(-2, 2, 100)[:, None], (3, 1, 1))
    contexts, truth = tasks(random, 3, options.sets, grid)
    mean, deviation = model(contexts, targets=grid)
    figure, panels = plt.subplots(1, 3, figsize=(11, 3.5), sharey=True)
    for task, axes in enumerate(panels):
        common.plot_band(axes, grid[task], mean[task], deviation[task])
        axes.plot(grid[task], truth[task], "k:", label="truth")
        for number, points in enumerate(contexts):
            axes.plot(*points[task].T, "o", label=f"context set {number}")
        axes.set(xlabel="x", title=f"new task {task}")
    panels[-1].legend(loc="center left", bbox_to_anchor=(1, 0.5), fontsize="small")
    common.save_plot(figure, options.out / "neural_process.png")


if __name__ == "__main__":
    main()
