"""Trains 16 MLPs in one compiled program. They agree near the data, and spread out away from it."""

import common
import matplotlib.pyplot as plt
import numpy as np
import optax
from flax import nnx

import layerseq as ls


def loss_fn(model, x, y):
    return ((model(x) - y) ** 2).mean()


def main():
    parser = common.parser(__doc__)
    parser.add_argument("--method", default="vectorized", choices=["sequential", "vectorized", "parallel"])
    options = parser.parse_args()
    x, y = common.sine_with_a_gap(60)
    models = [ls.mlp([1, 64, 64, 1], rngs=nnx.Rngs(seed)) for seed in range(16)]
    epochs = 200 if options.short else 1500
    histories = ls.fit_ensemble(
        models, loss_fn, (x, y), optax.adam(5e-3), method=options.method, epochs=epochs
    )
    print(f"mean final loss: {np.mean([history['loss'][-1] for history in histories]):.4f}")

    grid = np.linspace(-2.5, 2.5, 200)[:, None]
    predictions = np.stack([model(grid) for model in models])
    near = np.std([model(x) for model in models], axis=0).mean()
    print(f"spread: {near:.3f} at the data, {predictions.std(0)[[0, -1]].mean():.3f} at the edges")

    figure, axes = plt.subplots(figsize=(7, 4))
    common.plot_band(axes, grid, predictions.mean(0), predictions.std(0))
    axes.plot(x, y, "k.", label="data")
    axes.set(xlabel="x", ylabel="y", title=f"An ensemble of {len(models)} MLPs")
    axes.legend()
    common.save_plot(figure, options.out / "ensemble.png")


if __name__ == "__main__":
    main()
