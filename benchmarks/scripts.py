"""The scripts that `whole` times: `python -m benchmarks.scripts LIBRARY JOB`.

Each imports only its own library.
"""

import itertools
import sys

import numpy as np

SIZES, EPOCHS, BATCH, TRAIN = [64, 128, 128, 10], 30, 64, 1100
SWEEP = list(itertools.product((2e-4, 4e-4, 7e-4, 2e-3, 4e-3), (0.15, 0.3)))
SETTINGS = {"one": SWEEP[:1], "sweep": SWEEP, "again": [(4e-3, 0.15)]}
WIDTH, DEPTH, EDITS, EPOCHS_AN_EDIT, DEEP_RATE = SIZES[0], 32, 10, 2, 1e-3


def data():
    random = np.random.default_rng(0)
    x = random.standard_normal((1400, SIZES[0]), np.float32)
    return x, (x @ random.standard_normal((SIZES[0], SIZES[-1]))).argmax(1)


def edit(model, number, new_block):
    """Two insertions, then a deletion, and so on, each at another place."""
    if number % 3 == 2:
        del model[2 * number]
    else:
        model.insert(2 * number, new_block())


def cross_entropy(model, x, y):
    import optax

    return optax.softmax_cross_entropy_with_integer_labels(model(x), y).mean()


def layerseq_run(x, y, rate, dropout):
    import optax
    from flax import nnx

    import layerseq as ls

    model = ls.mlp(SIZES, dropout=dropout, rngs=nnx.Rngs(0))
    train, held_out = (x[:TRAIN], y[:TRAIN]), (x[TRAIN:], y[TRAIN:])
    tx = optax.adamw(rate)
    ls.fit(model, cross_entropy, train, tx, epochs=EPOCHS, batch_size=BATCH, validation=held_out)
    return ls.predict(model, x[TRAIN:])


def layerseq_edits(x, y):
    import optax
    from flax import nnx

    import layerseq as ls

    rngs = nnx.Rngs(0)

    def block():
        return ls.Residual(nnx.LayerNorm(WIDTH, rngs=rngs), nnx.Linear(WIDTH, WIDTH, rngs=rngs), nnx.relu)

    model = ls.Sequential(*(block() for _ in range(DEPTH)), nnx.Linear(WIDTH, SIZES[-1], rngs=rngs))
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
    for rows in torch.randperm(TRAIN).split(BATCH):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
        optimizer.step()
    model.eval()


def pytorch_run(x, y, rate, dropout):
    import torch
    from torch import nn

    torch.manual_seed(0)
    x, y = torch.from_numpy(x), torch.from_numpy(y)
    layers = []
    for pair in itertools.pairwise(SIZES):
        layers += [nn.Linear(*pair), nn.ReLU(), nn.Dropout(dropout)]
    model = nn.Sequential(*layers[:-2])
    optimizer = torch.optim.AdamW(model.parameters(), rate, fused=True)
    for _ in range(EPOCHS):
        pytorch_epoch(model, optimizer, x, y)
        with torch.no_grad():
            nn.functional.cross_entropy(model(x[TRAIN:]), y[TRAIN:]).item()
    return model(x[TRAIN:]).detach().numpy()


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
    model = nn.Sequential(*(Block() for _ in range(DEPTH)), nn.Linear(WIDTH, SIZES[-1]))
    optimizer = torch.optim.AdamW(model.parameters(), DEEP_RATE, fused=True)
    for number in range(EDITS):
        edit(model, number, block)
        for _ in range(EPOCHS_AN_EDIT):
            pytorch_epoch(model, optimizer, x, y)
    return model(x[TRAIN:]).detach().numpy()


def keras_run(x, y, rate, dropout):
    import keras

    keras.utils.set_random_seed(0)
    layers = [keras.Input(SIZES[:1])]
    for width in SIZES[1:-1]:
        layers += [keras.layers.Dense(width, "relu"), keras.layers.Dropout(dropout)]
    model = keras.Sequential([*layers, keras.layers.Dense(SIZES[-1])])
    model.compile(keras.optimizers.AdamW(rate), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    held_out = (x[TRAIN:], y[TRAIN:])
    model.fit(x[:TRAIN], y[:TRAIN], batch_size=BATCH, epochs=EPOCHS, validation_data=held_out, verbose=0)
    return model.predict_on_batch(x[TRAIN:])


RUNS = {"layerseq": layerseq_run, "PyTorch": pytorch_run, "Keras": keras_run}
EDITED = {"layerseq": layerseq_edits, "PyTorch": pytorch_edits}


def main(library, job):
    x, y = data()
    if job == "edits":
        predictions = [EDITED[library](x, y)]
    else:
        predictions = [RUNS[library](x, y, *settings) for settings in SETTINGS[job]]
    for logits in predictions:
        accuracy = (logits.argmax(1) == y[TRAIN:]).mean()
        assert accuracy > 0.2, f"{library} learnt nothing: its accuracy is {accuracy}, and chance is 0.1."


if __name__ == "__main__":
    main(*sys.argv[1:])
