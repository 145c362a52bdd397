"""Deepens a network, then prunes it, in one `fit` and with one optimizer."""

import common
import matplotlib.pyplot as plt
import numpy as np
import optax
from flax import nnx

import layerseq as ls

WIDTH = 48


def block(rngs):
    """It starts as the identity, so adding it does not disturb what was learned."""
    out = nnx.Linear(WIDTH, WIDTH, kernel_init=nnx.initializers.zeros, rngs=rngs)
    return ls.Residual(nnx.Linear(WIDTH, WIDTH, rngs=rngs), nnx.gelu, out)


def main():
    options = common.parser(__doc__).parse_args()
    train, test = common.digits()
    rngs, phase = nnx.Rngs(0), 1 if options.short else 12
    body = ls.Sequential(block(rngs))
    model = ls.Sequential(nnx.Linear(64, WIDTH, rngs=rngs), body, nnx.Linear(WIDTH, 10, rngs=rngs))
    edits = []

    def edit(epoch, model, history):
        if epoch + 1 == phase:
            body.extend(block(rngs) for _ in range(7))
        elif epoch + 1 == 2 * phase:
            start = model[0](train[0])
            states = [start, *body.activations(start)]
            changes = np.linalg.norm(np.diff(states, axis=0), axis=(1, 2))
            for position in sorted(np.argsort(changes)[:5], reverse=True):  # The blocks that do least.
                del body[position]
        else:
            return
        edits.append((epoch + 1, len(body)))
        print(f"epoch {epoch + 1}: accuracy {history['val_accuracy'][-1]:.1%}; now {len(body)} blocks")

    settings = {"epochs": 3 * phase, "batch_size": 64, "validation": test, "callbacks": [edit]}
    history = ls.fit(model, common.loss_fn, train, optax.adamw(2e-3), **settings)
    print(f"test accuracy with {len(body)} blocks: {history['val_accuracy'][-1]:.1%}")

    figure, axes = plt.subplots(figsize=(7, 4))
    common.plot_losses(axes, history, "Digits, starting from 1 block")
    for epoch, count in edits:
        axes.axvline(epoch, color="0.6", linestyle=":")
        axes.text(epoch, 0.94, f" {count} blocks", transform=axes.get_xaxis_transform())
    common.save_plot(figure, options.out / "grow_and_prune.png")


if __name__ == "__main__":
    main()
