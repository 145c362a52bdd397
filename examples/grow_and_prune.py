"""Grows a narrow MLP on the digits, then prunes it, with the optimizer's state and with a fresh optimizer."""

import common
import matplotlib.pyplot as plt
import numpy as np
import optax
from flax import nnx

import layerseq as ls

NARROW, WIDE, PRUNED = 8, 64, 24
HIDDEN = ("0", "2")  # the layers whose units are edited
TX = optax.adam(1e-2)


def grow(model, x, seed):
    for path in HIDDEN:
        ls.units(model, path, x).grow(WIDE - NARROW, rngs=nnx.Rngs(seed))


def prune(model, x, seed):
    for path in HIDDEN:
        units = ls.units(model, path, x)
        units.keep(np.argsort(units.norms())[-PRUNED:])


def run(seed, steps, keeps_state, train, test):
    """The loss on all training data after each step, and the test accuracy at the end."""
    model = ls.mlp([64, NARROW, NARROW, 10], rngs=nnx.Rngs(seed))
    optimizer = ls.Optimizer(model, TX)
    losses = []
    for edit in (None, grow, prune):
        if edit:
            edit(model, train[0][:1], 100 + seed)
        if not keeps_state:
            optimizer.reset(model)  # As a new optimizer, but both runs see the same batches.
        options = {"steps": steps, "every": 1, "batch_size": 64, "seed": seed, "validation": [train]}
        losses.append(ls.fit(model, common.loss_fn, train, optimizer, **options)["val_loss"])
    return np.array(losses), ls.evaluate(model, common.loss_fn, test)["accuracy"]


def main():
    options = common.parser(__doc__).parse_args()
    train, test = common.digits()
    seeds, steps = (1, 60) if options.short else (8, 200)
    figure, axes = plt.subplots(figsize=(8, 4.5))
    for name, keeps_state in [("state follows", True), ("fresh optimizer", False)]:
        losses, accuracies = zip(
            *[run(seed, steps, keeps_state, train, test) for seed in range(seeds)], strict=True
        )
        _, grown, pruned = median = np.median(losses, 0)
        print(
            f"{name}: loss {grown[:20].mean():.3f} after growing, {pruned[:20].mean():.3f} after pruning, "
            f"{pruned[-20:].mean():.4f} at the end; test accuracy {np.mean(accuracies):.1%}"
        )
        axes.semilogy(np.arange(1, median.size + 1), median.ravel(), label=name, linewidth=1)
    for stage, text in [(1, f"grow to {WIDE}"), (2, f"prune to {PRUNED}")]:
        axes.axvline(stage * steps, color="gray", linestyle=":")
        axes.annotate(text, (stage * steps + 3, 0.95), xycoords=("data", "axes fraction"))
    title = f"Digits, two hidden layers of {NARROW} units at first; median of {seeds} seeds"
    axes.set(xlabel="step", ylabel="cross-entropy on all training data", title=title)
    axes.legend(loc="lower left")
    common.save_plot(figure, options.out / "grow_and_prune.png")


if __name__ == "__main__":
    main()
