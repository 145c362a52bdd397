"""A diffusion model of handwritten digits: a U-Net of MLP blocks.

Kill it and start it again, and it resumes.
"""

import common
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import optax
from flax import nnx

import layerseq as ls

WIDTH, DEPTH, SAMPLING_STEPS = 128, 4, 50


class Block(nnx.Module):
    def __init__(self, rngs):
        self.norm, self.clock = nnx.LayerNorm(WIDTH, rngs=rngs), nnx.Linear(16, WIDTH, rngs=rngs)
        self.mlp = ls.mlp([WIDTH, WIDTH, WIDTH], activation=nnx.silu, rngs=rngs)

    def __call__(self, h, time):
        return h + self.mlp(self.norm(h) + self.clock(time))


class UNet(nnx.Module):
    def __init__(self, rngs):
        self.embed, self.head = nnx.Linear(64, WIDTH, rngs=rngs), nnx.Linear(WIDTH, 64, rngs=rngs)
        self.down = ls.Sequential([Block(rngs) for _ in range(DEPTH)])
        self.up = nnx.List([Block(rngs) for _ in range(DEPTH)])

    def __call__(self, x, *, time):
        angles = time * jnp.pi * jnp.arange(1, 9) / 2
        time = jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], -1)
        skips = self.down.activations(self.embed(x), time=time)
        h = skips[-1]
        for block in self.up:
            h = block((h + skips.pop()) / 2, time)
        return self.head(h)


def mixed(images, noise, time):
    """The noisy images at a time from 0 to 1, and the velocity that the model learns."""
    signal, rest = jnp.cos(time * jnp.pi / 2), jnp.sin(time * jnp.pi / 2)
    return signal * images + rest * noise, signal * noise - rest * images


def loss_fn(model, images, *, key):
    time_key, noise_key = jax.random.split(key)
    time = jax.random.uniform(time_key, (len(images), 1))
    noisy, velocity = mixed(images, jax.random.normal(noise_key, images.shape), time)
    return jnp.mean((model(noisy, time=time) - velocity) ** 2)


@ls.jit
def sample(model, x):
    """Deterministic (DDIM) sampling: each step turns back along the predicted velocity."""

    def step(x, time):
        return mixed(x, model(x, time=jnp.full((len(x), 1), time)), -1 / SAMPLING_STEPS)[0], None

    return jax.lax.scan(step, x, jnp.linspace(1, 0, SAMPLING_STEPS, endpoint=False))[0]


def main():
    options = common.parser(__doc__).parse_args()
    train, test = ((2 * x - 1,) for x, _ in common.digits())
    model, steps = UNet(nnx.Rngs(0)), 200 if options.short else 5000
    print(ls.explain(model, train[0], time=train[0][:, :1]))
    optimizer = ls.Optimizer(model, optax.adam(optax.cosine_decay_schedule(3e-3, steps)), ema=1 - 20 / steps)
    path = options.out / f"diffusion{'-short' * options.short}.safetensors"
    history = ls.fit(
        model,
        loss_fn,
        train,
        optimizer,
        steps=steps,
        every=steps // 10,
        batch_size=64,
        validation=test,
        checkpoint=path,
    )
    print(
        f"validation loss: {history['val_loss'][0]:.3f} -> {history['val_loss'][-1]:.3f} after {steps} steps"
    )

    drawn = sample(optimizer.averaged(model), jax.random.normal(jax.random.key(0), (36, 64)))
    figure, panels = plt.subplots(1, 2, figsize=(8, 4.3))
    for axes, images, title in zip(panels, (train[0][:36], drawn), ("data", "samples"), strict=True):
        tiles = jnp.pad(images.reshape(6, 6, 8, 8), [(0, 0), (0, 0), (1, 1), (1, 1)], constant_values=-1)
        axes.imshow(tiles.transpose(0, 2, 1, 3).reshape(60, 60), cmap="gray_r", vmin=-1, vmax=1)
        axes.set(title=title, xticks=[], yticks=[])
    common.save_plot(figure, options.out / "diffusion.png")


if __name__ == "__main__":
    main()
