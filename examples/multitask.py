"""Two tasks take turns on digits. How far does the idle head drift under "skip" and under "zero"?"""

import common
import matplotlib.pyplot as plt
import numpy as np
import optax
from flax import nnx

import layerseq as ls

TURN = 50  # steps that one task runs before the other takes over


def labels_of(task, y):
    return y if task == "digit" else y % 2


@ls.jit
def step(model, optimizer, x, labels, task):
    optimizer.update(model, ls.grad(lambda model: common.cross_entropy(model(x, index=task), labels))(model))


def train(unused, data, turns):
    """The model, and at each step how far the parity head has moved in all while it was idle."""
    rngs, random = nnx.Rngs(0), np.random.default_rng(0)
    heads = ls.Switch({"digit": ls.mlp([64, 32, 10], rngs=rngs), "parity": ls.mlp([64, 32, 2], rngs=rngs)})
    model = ls.Sequential(nnx.Linear(64, 64, rngs=rngs), nnx.relu, heads)
    optimizer = ls.Optimizer(model, optax.adamw(3e-3, weight_decay=0.05), unused=unused)

    def parity_weights():
        return np.concatenate([np.ravel(array) for array in ls.parameters(heads["parity"]).values()])

    moves = []
    for number in range(turns * TURN):
        task = ("parity", "digit")[number // TURN % 2]
        rows, before = random.choice(len(data[0]), 64), parity_weights()
        step(model, optimizer, data[0][rows], labels_of(task, data[1][rows]), task)
        moves.append(np.linalg.norm(parity_weights() - before) if task == "digit" else 0)
    return model, np.cumsum(moves)


def main():
    options = common.parser(__doc__).parse_args()
    data, (x, y) = common.digits()
    turns = 2 if options.short else 20
    figure, axes = plt.subplots(figsize=(7, 4))
    for unused in ("skip", "zero"):
        model, drift = train(unused, data, turns)
        scores = [
            f"{t} {common.accuracy(model(x, index=t), labels_of(t, y)):.1%}" for t in ("digit", "parity")
        ]
        print(f'unused="{unused}": idle drift {drift[-1]:.3f}; test accuracy: {", ".join(scores)}')
        axes.plot(drift, label=f'unused="{unused}"')
    for start in range(TURN, turns * TURN, 2 * TURN):
        axes.axvspan(start, start + TURN, color="0.93", zorder=0)
    axes.set(xlabel="step", ylabel="distance moved while idle", title="The parity head (idle where shaded)")
    axes.legend()
    common.save_plot(figure, options.out / "multitask.png")


if __name__ == "__main__":
    main()
