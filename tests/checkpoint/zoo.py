"""One of every built-in layer, with an input. Run as a module, it writes this Flax version's fixtures."""

import functools
from pathlib import Path

import flax
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import layerseq as ls
from layerseq import flows
from layerseq.checkpoint.file import FORMAT

FIXTURES = Path(__file__).parent / "fixtures"
X = np.linspace(-1, 1, 12, dtype=np.float32).reshape(2, 3, 2)


def layers(seed):
    rngs = nnx.Rngs(seed)
    linear = lambda out=2: nnx.Linear(2, out, rngs=rngs)  # noqa: E731
    rnn = lambda cell: nnx.RNN(cell(2, 2, rngs=rngs))  # noqa: E731
    return {
        "Linear": linear(),
        "LinearGeneral": nnx.LinearGeneral(2, (2, 1), precision=jax.lax.Precision.HIGHEST, rngs=rngs),
        "Conv": nnx.Conv(2, 2, 3, padding="CAUSAL", rngs=rngs),
        "ConvTranspose": nnx.ConvTranspose(2, 2, 3, rngs=rngs),
        "Einsum": nnx.Einsum("abc,cd->abd", (2, 2), rngs=rngs),
        "Embed": ls.Sequential(functools.partial(jnp.argmax, axis=1), nnx.Embed(3, 2, rngs=rngs)),
        "BatchNorm": nnx.BatchNorm(2, rngs=rngs),
        "LayerNorm": nnx.LayerNorm(2, epsilon=0.1, param_dtype=jnp.bfloat16, rngs=rngs),
        "RMSNorm": nnx.RMSNorm(2, rngs=rngs),
        "GroupNorm": nnx.GroupNorm(2, 1, rngs=rngs),
        "InstanceNorm": nnx.InstanceNorm(2, rngs=rngs),
        "SpectralNorm": nnx.SpectralNorm(linear(), rngs=rngs),
        "WeightNorm": nnx.WeightNorm(linear(), scale_init=nnx.initializers.constant(2.0), rngs=rngs),
        "Dropout": nnx.Dropout(0.5, rngs=rngs),
        "MultiHeadAttention": nnx.MultiHeadAttention(1, 2, decode=False, rngs=rngs),
        "LoRA": nnx.LoRA(2, 1, 2, base_module=linear(), rngs=rngs),
        "LoRALinear": nnx.LoRALinear(2, 2, lora_rank=1, rngs=rngs),
        "PReLU": nnx.PReLU(),
        "LSTMCell": rnn(nnx.LSTMCell),
        "OptimizedLSTMCell": rnn(nnx.OptimizedLSTMCell),
        "GRUCell": rnn(nnx.GRUCell),
        "Bidirectional": nnx.Bidirectional(rnn(nnx.SimpleCell), rnn(nnx.SimpleCell)),
        "Sequential": nnx.Sequential(linear(), nnx.gelu, functools.partial(nnx.avg_pool, window_shape=(2,))),
        "containers": ls.Sequential(
            ls.Residual({"inner": linear()}, remat=jax.checkpoint_policies.dots_saveable),
            ls.Parallel(linear(), jnp.exp),
            ls.Zip(linear(), nnx.relu),
            ls.Splat(jnp.add),
            ls.Parallel(jnp.sin, jnp.sin, merge=ls.agree(0.1)),
            functools.partial(jnp.multiply, np.float32(2)),
            ls.Parallel(linear(), jnp.cos, merge=ls.add),
            ls.Parallel(linear(), jnp.cos, merge=ls.concat(1)),
        ),
        "flows": ls.Sequential(
            flows.Affine(2),
            flows.Coupling([True, False], linear(4)),
            flows.Permute([1, 0]),
            flows.Inverse(flows.Cumsum()),
        ),
    }


def loss(model, x):
    return jnp.mean(model(x, index=0) ** 2)


def run():
    """A model that was edited and partly frozen in training, and its optimizer."""
    rngs = nnx.Rngs(0)
    model = ls.mlp([2] * 7, rngs=rngs, dropout=0.2, norm=nnx.BatchNorm)
    model.append(ls.Switch(model[0], nnx.Linear(2, 2, rngs=rngs)), name="heads")
    optimizer = ls.Optimizer(model, optax.adamw(0.01, eps=1e-3))
    ls.fit(model, loss, (X,), optimizer, epochs=2)
    del model[1]
    ls.freeze(model[3])
    return model, optimizer


def fitted(steps, checkpoint, rate=0.01, x=X):
    """A run by steps, with a moving average and early stopping. Gives its history and its average."""
    model = ls.mlp([2, 4, 2], rngs=nnx.Rngs(0))
    optimizer = ls.Optimizer(model, optax.sgd(rate, 0.9), ema=0.5, master=True)
    options = {"every": 2, "validation": (X,), "callbacks": [ls.EarlyStopping()], "checkpoint": checkpoint}
    history = ls.fit(model, lambda m, x: jnp.mean(m(x) ** 2), (x,), optimizer, steps=steps, **options)
    return dict(history), ls.parameters(optimizer.averaged(model))


if __name__ == "__main__":
    stem = FIXTURES / f"format-{FORMAT}-flax-{flax.__version__}"
    assert not list(FIXTURES.glob(f"{stem.name}-*")), "The fixtures of a format are written once."
    ls.save(
        f"{stem}-layers.safetensors",
        {"layers": layers(0), "outputs": {n: m(X) for n, m in layers(0).items()}},
    )
    model, optimizer = run()
    ls.save(f"{stem}-run.safetensors", (model, optimizer))
    losses = ls.fit(model, loss, (X,), optimizer, epochs=3)["loss"]
    ls.save(f"{stem}-losses.safetensors", losses)
    fitted(4, f"{stem}-fit.safetensors")
