"""The scripts that `whole` times: `python -m benchmarks.scripts LIBRARY JOB`.

Each imports only its own library.
"""

import itertools
import sys
from typing import NamedTuple

import numpy as np

INPUTS, CLASSES, BATCH, TRAIN, ROWS = 64, 10, 64, 1100, 1400
WIDTH, DEPTH, EDITS, EPOCHS_AN_EDIT, DEEP_RATE = INPUTS, 32, 10, 2, 1e-3


class Run(NamedTuple):
    hidden: tuple[int, ...] = (128, 128)
    rate: float = 1e-3
    dropout: float = 0.15
    epochs: int = 30
    held_out: range = range(TRAIN, ROWS)

    @property
    def sizes(self):
        return [INPUTS, *self.hidden, CLASSES]


SHAPES = [
    (48,),
    (100,),
    (200,),
    (30, 70),
    (128, 50),
    (60, 160),
    (90, 90),
    (50, 120, 64),
    (140, 44, 80),
    (76,) * 3,
]
FOLDS = [range(*ends) for ends in itertools.pairwise([0, 279, 558, 838, 1119, ROWS])]
SWEEP = itertools.product((2e-4, 4e-4, 7e-4, 2e-3, 4e-3), (0.15, 0.3))
FOLDED = itertools.product([(48,), (64, 64)], (5e-4, 1e-3, 2e-3), FOLDS)
JOBS = {
    "one": [Run(rate=2e-4)],
    "again": [Run(rate=4e-3)],
    "sweep": [Run(rate=rate, dropout=dropout) for rate, dropout in SWEEP],
    "search": [Run(hidden) for hidden in SHAPES],
    "folds": [Run(hidden, rate, epochs=60, held_out=fold) for hidden, rate, fold in FOLDED],
}


def data():
    random = np.random.default_rng(0)
    x = random.standard_normal((ROWS, INPUTS), np.float32)
    return x, (x @ random.standard_normal((INPUTS, CLASSES))).argmax(1)


def edit(model, number, new_block):
    """Two insertions, then a deletion, and so on, each at another place."""
    if number % 3 == 2:
        del model[2 * number]
    else:
        model.insert(2 * number, new_block())


def cross_entropy(model, x, y):
    import optax

    return optax.softmax_cross_entropy_with_integer_labels(model(x), y).mean()


def layerseq_run(train, held_out, run):
    import optax
    from flax import nnx

    import layerseq as ls

    model, tx = ls.mlp(run.sizes, dropout=run.dropout, rngs=nnx.Rngs(0)), optax.adamw(run.rate)
    ls.fit(model, cross_entropy, train, tx, epochs=run.epochs, batch_size=BATCH, validation=held_out)
    return ls.predict(model, held_out[0])


def layerseq_edits(x, y):
    import optax
    from flax import nnx

    import layerseq as ls

    rngs = nnx.Rngs(0)

    def block():
        return ls.Residual(nnx.LayerNorm(WIDTH, rngs=rngs), nnx.Linear(WIDTH, WIDTH, rngs=rngs), nnx.relu)

    model = ls.Sequential(*(block() for _ in range(DEPTH)), nnx.Linear(WIDTH, CLASSES, rngs=rngs))
    optimizer = ls.Optimizer(model, optax.adamw(DEEP_RATE))
    for number in range(EDITS):
        edit(model, number, block)
        ls.fit(
            model, cross_entropy, (x[:TRAIN], y[:TRAIN]), optimizer, epochs=EPOCHS_AN_EDIT, batch_size=BATCH
        )
    return ls.predict(model, x[TRAIN:])


def pytorch_epoch(model, optimizer, x, y):
    import torch

    model.train()
    for rows in torch.randperm(len(x)).split(BATCH):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
        optimizer.step()
    model.eval()


def pytorch_run(train, held_out, run):
    import torch
    from torch import nn

    torch.manual_seed(0)
    train, (x, y) = (list(map(torch.from_numpy, part)) for part in (train, held_out))
    layers = []
    for pair in itertools.pairwise(run.sizes):
        layers += [nn.Linear(*pair), nn.ReLU(), nn.Dropout(run.dropout)]
    model = nn.Sequential(*layers[:-2])
    optimizer = torch.optim.AdamW(model.parameters(), run.rate, fused=True)
    for _ in range(run.epochs):
        pytorch_epoch(model, optimizer, *train)
        with torch.no_grad():
            nn.functional.cross_entropy(model(x), y).item()
    return model(x).detach().numpy()


def pytorch_edits(x, y):
    import torch
    from torch import nn

    class Block(nn.Sequential):
        def __init__(self):
            super().__init__(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.ReLU())

        def forward(self, x):
            return x + super().forward(x)

    def block():
        new = Block()
        optimizer.add_param_group({"params": list(new.parameters())})  # The others keep their moments.
        return new

    torch.manual_seed(0)
    x, y = torch.from_numpy(x), torch.from_numpy(y)
    model = nn.Sequential(*(Block() for _ in range(DEPTH)), nn.Linear(WIDTH, CLASSES))
    optimizer = torch.optim.AdamW(model.parameters(), DEEP_RATE, fused=True)
    for number in range(EDITS):
        edit(model, number, block)
        for _ in range(EPOCHS_AN_EDIT):
            pytorch_epoch(model, optimizer, x[:TRAIN], y[:TRAIN])
    return model(x[TRAIN:]).detach().numpy()


def keras_run(train, held_out, run):
    import keras

    keras.utils.set_random_seed(0)
    layers = [keras.Input([INPUTS])]
    for width in run.hidden:
        layers += [keras.layers.Dense(width, "relu"), keras.layers.Dropout(run.dropout)]
    model = keras.Sequential([*layers, keras.layers.Dense(CLASSES)])
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.AdamW(run.rate), loss)
    model.fit(*train, batch_size=BATCH, epochs=run.epochs, validation_data=held_out, verbose=0)
    return model.predict_on_batch(held_out[0])


RUNS = {"layerseq": layerseq_run, "PyTorch": pytorch_run, "Keras": keras_run}
EDITED = {"layerseq": layerseq_edits, "PyTorch": pytorch_edits}


def predictions_and_labels(library, job):
    x, y = data()
    if job == "edits":
        yield EDITED[library](x, y), y[TRAIN:]
    for run in JOBS.get(job, []):
        is_held = np.isin(np.arange(ROWS), run.held_out)
        yield RUNS[library]((x[~is_held], y[~is_held]), (x[is_held], y[is_held]), run), y[is_held]


def main(library, job):
    for logits, labels in predictions_and_labels(library, job):
        accuracy = (logits.argmax(1) == labels).mean()
        assert accuracy > 0.2, f"{library} learnt nothing: its accuracy is {accuracy}, and chance is 0.1."


if __name__ == "__main__":
    main(*sys.argv[1:])
