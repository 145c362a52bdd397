"""Loads DistilGPT-2 into a Sequential, edits it while it trains, saves it, and reloads it in a new process.

It needs `pip install ".[gpt2]"`, and downloads about 350 MB from Hugging Face.
"""

import argparse
import subprocess
import sys
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import layerseq as ls

NAME = "distilbert/distilgpt2"
TEXT = (
    "A stack of layers is a list. You can add a layer, take one out, or swap two of them, "
    "and the optimizer remembers what it knew about each of the others."
)


class Embedding(nnx.Module):
    def __init__(self, config, rngs):
        self.wte = nnx.Embed(config.vocab_size, config.n_embd, rngs=rngs)
        self.wpe = nnx.Embed(config.n_positions, config.n_embd, rngs=rngs)

    def __call__(self, tokens):
        return self.wte(tokens) + self.wpe(jnp.arange(tokens.shape[-1]))


class Block(nnx.Module):
    def __init__(self, config, rngs):
        width, self.heads = config.n_embd, config.n_head
        self.ln_1, self.ln_2 = layer_norm(config, rngs), layer_norm(config, rngs)
        self.attn = nnx.Dict(
            c_attn=nnx.Linear(width, 3 * width, rngs=rngs), c_proj=nnx.Linear(width, width, rngs=rngs)
        )
        up, down = nnx.Linear(width, 4 * width, rngs=rngs), nnx.Linear(4 * width, width, rngs=rngs)
        self.mlp = ls.Sequential({"c_fc": up, "gelu": nnx.gelu, "c_proj": down})

    def __call__(self, x, mask):
        parts = jnp.split(self.attn.c_attn(self.ln_1(x)), 3, -1)
        query, key, value = (part.reshape(*x.shape[:-1], self.heads, -1) for part in parts)
        x = x + self.attn.c_proj(nnx.dot_product_attention(query, key, value, mask=mask).reshape(x.shape))
        return x + self.mlp(self.ln_2(x))


class Head(nnx.Module):
    def __init__(self, table):
        self.table = table  # Tied to the embedding.

    def __call__(self, x):
        return self.table.attend(x)


def layer_norm(config, rngs):
    return nnx.LayerNorm(config.n_embd, epsilon=config.layer_norm_epsilon, rngs=rngs)


def converted(reference):
    """The Transformers model as a Sequential. Layer names follow its names, so paths find the weights."""
    config, rngs = reference.config, nnx.Rngs(0)
    embed, blocks = (
        Embedding(config, rngs),
        ls.Sequential([Block(config, rngs) for _ in range(config.n_layer)]),
    )
    model = ls.Sequential(
        {"embed": embed, "h": blocks, "ln_f": layer_norm(config, rngs), "head": Head(embed.wte)}
    )
    weights, steps = reference.transformer.state_dict(), {}
    for path, old in ls.parameters(model).items():
        *owner, kind = path.removeprefix("embed/").split("/")
        steps[path] = weights[".".join([*owner, "bias" if kind == "bias" else "weight"])].numpy() - old
    ls.move(model, along=steps)
    return model


@ls.jit
def logits_of(model, tokens):
    return model(tokens, mask=nnx.make_causal_mask(tokens))


def loss_fn(model, tokens):
    logits = model(tokens, mask=nnx.make_causal_mask(tokens))
    return optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], tokens[:, 1:]).mean()


def train(label, model, optimizer, tokens):
    losses = ls.fit(model, loss_fn, (tokens,), optimizer, epochs=5)["loss"]
    print(f"{label}: loss {losses[0]:.2f} -> {losses[-1]:.2f}", flush=True)


def transformation():
    return optax.adamw(5e-5)


def operate(path):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    reference = AutoModelForCausalLM.from_pretrained(NAME).eval()
    tokens = np.array([AutoTokenizer.from_pretrained(NAME).encode(TEXT)], np.int32)
    model = converted(reference)
    with torch.no_grad():
        expected = reference(torch.tensor(tokens)).logits.numpy()
    error = np.abs(logits_of(model, tokens) - expected).max()
    print(f"largest difference from Transformers' logits: {error:.1e}")
    assert error < 1e-3

    frozen = ls.Sequential(model["embed"], model["h"][:3])
    ls.freeze(frozen)
    before, optimizer = ls.parameters(frozen), ls.Optimizer(model, transformation())
    train("6 blocks, 3 frozen", model, optimizer, tokens)
    del model["h"][4]
    train("5 blocks, same optimizer", model, optimizer, tokens)
    kept = all(np.array_equal(before[path], now) for path, now in ls.parameters(frozen).items())
    print(f"frozen weights kept their bits: {kept}", flush=True)
    ls.save(path, {"run": (model, optimizer), "tokens": tokens, "logits": logits_of(model, tokens)})


def reload(path):
    saved = ls.load(path, allow=[Embedding, Block, Head], tx=transformation())
    model, optimizer = saved["run"]
    same = np.array_equal(logits_of(model, saved["tokens"]), saved["logits"])
    print(f"new process: {len(model['h'])} blocks, same logits: {same}")
    train("resumed", model, optimizer, saved["tokens"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--file", type=Path, default=Path("out/gpt2.safetensors"), help="the checkpoint")
    parser.add_argument("--reload", action="store_true", help="only load the checkpoint, and go on training")
    options = parser.parse_args()
    if options.reload:
        reload(options.file)
    else:
        operate(options.file)
        subprocess.run([sys.executable, __file__, "--reload", "--file", options.file], check=True)


if __name__ == "__main__":
    main()
