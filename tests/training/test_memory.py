"""A call frees its arrays as it returns, without waiting for Python's cycle collector."""

import gc

import jax
import numpy as np
import optax
import pytest

import layerseq as ls
from tests.helpers import blocks, square

X = np.ones((64, 4), np.float32)
CALLS = {
    "fit": lambda model, tx, path: ls.fit(model, square, (X,), tx, batch_size=24, validation=(X,)),
    "callbacks": lambda model, tx, path: ls.fit(
        model, square, (X,), tx, batch_size=32, epochs=2, callbacks=[ls.EarlyStopping("loss")]
    ),
    "checkpoint": lambda model, tx, path: ls.fit(
        model, square, (X,), tx, batch_size=32, checkpoint=path, resume="never"
    ),
    "iterable": lambda model, tx, path: ls.fit(model, square, [(X,)] * 2, tx),
    "evaluate": lambda model, tx, path: ls.evaluate(model, square, (X,)),
    "predict": lambda model, tx, path: ls.predict(model, X),
}


def live_bytes():
    return sum(array.nbytes for array in jax.live_arrays())


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_repeated_calls_pile_up_no_arrays(call, tmp_path):
    model = blocks(5)
    arguments = model, ls.Optimizer(model, optax.adam(0.01)), tmp_path / "run"
    call(*arguments)
    call(*arguments)
    gc.collect()
    gc.disable()
    try:
        before = live_bytes()
        for _ in range(3):
            call(*arguments)
        after = live_bytes()
    finally:
        gc.enable()
    assert after <= before
