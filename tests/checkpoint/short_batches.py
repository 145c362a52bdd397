"""A run whose epochs end in a short batch. Run as a script under a release, it writes that one's fixtures."""

import sys
from pathlib import Path

import numpy as np
import optax
from flax import nnx
from safetensors.numpy import save_file

import layerseq as ls

FIXTURES = Path(__file__).parent / "fixtures"
X = np.cos(np.arange(22, dtype=np.float32) ** 2).reshape(11, 2)


def losses(epochs, checkpoint, **options):
    model, loss_fn = nnx.Linear(2, 2, rngs=nnx.Rngs(0)), lambda model, x: ((model(x) - x) ** 2).mean()
    options = {"epochs": epochs, "batch_size": 4, "checkpoint": checkpoint, **options}
    return ls.fit(model, loss_fn, (X,), optax.sgd(0.1, 0.9), **options)["loss"]


if __name__ == "__main__":
    stem = FIXTURES / f"format-{sys.argv[1]}-short-batches"
    assert not list(FIXTURES.glob(f"{stem.name}*")), "The fixtures of a format are written once."
    losses(2, f"{stem}.safetensors")
    save_file({"loss": np.asarray(losses(4, None))}, f"{stem}-losses.safetensors")
