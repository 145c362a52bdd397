"""One encoder, two heads. The deep head is packed, and the other does not change while it is idle."""

import common
import matplotlib.pyplot as plt
import numpy as np
import optax
from flax import nnx

import layerseq as ls

WIDTH, BLOCKS = 64, 16


class Reader(nnx.Module):
    def __init__(self, rngs):
        def block():
            linear = nnx.Linear(WIDTH, WIDTH, kernel_init=nnx.initializers.normal(0.02), rngs=rngs)
            return ls.Residual(nnx.LayerNorm(WIDTH, rngs=rngs), linear, nnx.gelu)

        self.encoder = ls.mlp([64, 256, WIDTH], dropout=0.3, rngs=rngs)
        self.digit = ls.Sequential([block() for _ in range(BLOCKS)])
        self.digit.append(nnx.Linear(WIDTH, 10, rngs=rngs), name="logits")
        self.parity = ls.mlp([WIDTH, 32, 2], rngs=rngs)

    def __call__(self, x):
        return self.digit(self.encoder(x))


def both_losses(model, x, y):
    features = model.encoder(x)
    pairs = (model.digit(features), y), (model.parity(features), y % 2)
    return sum(common.cross_entropy(*pair) for pair in pairs)


def main():
    options = common.parser(__doc__).parse_args()
    train, test = common.digits()
    model, epochs = Reader(nnx.Rngs(0)), 6 if options.short else 60
    print(ls.explain(model, test[0]))

    rate = optax.cosine_decay_schedule(3e-3, (epochs + 1) * -(-len(train[0]) // 64))
    optimizer = ls.Optimizer(model, optax.adamw(rate, weight_decay=0.05))
    # One epoch on both heads gives the parity head momentum, which plain Optax would go on applying.
    ls.fit(model, both_losses, train, optimizer, batch_size=64)
    before = ls.parameters(model.parity)
    history = ls.fit(model, common.loss_fn, train, optimizer, epochs=epochs, batch_size=64, validation=test)

    kept = all(np.array_equal(before[path], now) for path, now in ls.parameters(model.parity).items())
    print(f"test accuracy: {history['val_accuracy'][-1]:.1%}")
    print(f"idle head unchanged through {len(history['loss'])} AdamW steps: {kept}")

    figure, axes = plt.subplots(figsize=(7, 4))
    common.plot_losses(axes, history, f"Digits, {BLOCKS} residual blocks")
    common.save_plot(figure, options.out / "digits.png")


if __name__ == "__main__":
    main()
