"""A sweep over Python numbers compiles once, and each run has its own numbers."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import layerseq as ls
from tests.helpers import assert_close, blocks, compilations, inputs, run_python

X = inputs(10, 4)


def run(rate=0.01, decay=0.02, dropout=0.1, weight=0.3, peak=0.04, remat=None):
    """With two forms of batch, validation and a packed stack. Gives our weights and those of eager steps."""

    def build():
        model = blocks(4, dropout=dropout)
        model.remat = remat
        schedule = optax.warmup_cosine_decay_schedule(0.001, peak, 2, 9)
        tx = optax.chain(optax.adamw(schedule, weight_decay=decay, eps=1e-3), optax.scale(rate * 10))
        return model, ls.Optimizer(model, tx)

    def loss_fn(model, x):
        return jnp.mean(model(x) ** 2) + weight * jnp.mean(jnp.abs(model(x)))

    model, optimizer = build()
    with compilations() as compiled:
        ls.fit(model, loss_fn, (X,), optimizer, epochs=2, batch_size=6, shuffle=False, validation=(X,))
        ls.predict(model, X)
    twin, twins = build()
    with jax.disable_jit():
        for x in [X[:6], X[6:]] * 2:
            twins.update(twin, ls.grad(loss_fn)(twin, x))
    assert_close(ls.parameters(model), ls.parameters(twin), 1e-4)
    return compiled


@pytest.mark.parametrize("remat", [None, "layer"])
def test_a_sweep_compiles_once_also_where_numbers_are_round_or_happen_to_be_equal(remat):
    run(remat=remat)
    assert not run(rate=0.1, decay=0.1, dropout=0.5, weight=1.0, peak=0.1, remat=remat)
    assert not run(rate=0.05, decay=0.9, dropout=0.2, weight=2.0, peak=0.002, remat=remat)


def test_numbers_in_control_flow_and_in_narrow_dtypes_are_arguments_too():
    def function(scale):
        def body(x, _):
            return jax.lax.cond(x.sum() > 0, lambda: x * scale, lambda: x - scale), None

        inner = jax.jit(lambda x: x.astype(jnp.bfloat16) * scale)
        return lambda x: (jax.lax.scan(body, x, length=3)[0], inner(x))

    x = jnp.ones(2)
    ls.jit(function(0.25))(x)
    with compilations() as compiled:
        carried, narrow = ls.jit(function(1.5))(x)
    assert not compiled
    assert (carried.tolist(), narrow.tolist(), narrow.dtype) == ([1.5**3] * 2, [1.5] * 2, jnp.bfloat16)


def test_members_with_other_numbers_do_not_share_the_first_ones():
    models = [nnx.Linear(4, 4, rngs=nnx.Rngs(0)) for _ in range(2)]
    optimizers = [
        ls.Optimizer(model, optax.sgd(rate)) for model, rate in zip(models, (0.1, 0.2), strict=True)
    ]
    with pytest.raises(ls.StructureError, match="their optimizers differ"):
        ls.fit_ensemble(models, lambda model, x: model(x).sum(), (X,), optimizers)


SCRIPT = """
import sys, zlib, jax, numpy as np, optax
from flax import nnx
import layerseq as ls

events = []
jax.monitoring.register_event_duration_secs_listener(lambda event, *_, **__: events.append(event))
jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
count = lambda end: sum(event.endswith(end) for event in events)
loss_fn = lambda model, x: (model(x) ** 2).mean()
x = np.sin(np.arange(40, dtype=np.float32)).reshape(10, 4)
for rate in map(float, sys.argv[1:]):
    events.clear()
    model = ls.mlp([4, 8, 4], dropout=rate, rngs=nnx.Rngs(0))
    ls.fit(model, loss_fn, (x,), optax.adamw(rate), epochs=2, batch_size=4, validation=(x,))
    bits = zlib.crc32(ls.predict(model, x).tobytes())
    print(count("backend_compile_duration"), count("cache_hits"), bits)
"""


@pytest.mark.cpu("elsewhere Flax draws each kernel itself")
def test_a_first_run_compiles_little_and_a_second_process_nothing_with_the_same_bits(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")

    def runs(*rates):
        lines = run_python("-c", SCRIPT, *rates).splitlines()[-len(rates) :]
        return [np.array(line.split(), int) for line in lines]

    first, second = runs(0.1, 0.3)
    (again,) = runs(0.3)
    assert 0 < first[0] <= 12
    assert second[0] == 0
    assert again[0] == again[1] > 0  # Each compilation was found.
    assert first[2] != second[2] == again[2]
