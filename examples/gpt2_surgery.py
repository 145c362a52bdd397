"""Loads DistilGPT-2 by path, patches its activations, and trains and saves LoRA adapters alone.

It needs `pip install ".[gpt2]"`, and downloads about 350 MB from Hugging Face.
"""

import common
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
import torch
from flax import nnx
from transformers import AutoModelForCausalLM, AutoTokenizer

import layerseq as ls

NAME = "distilbert/distilgpt2"
PROMPTS = [f"When John and Mary went to the store, {giver} gave a drink to" for giver in ("John", "Mary")]
TEXT = "A stack of layers is a list. You can add a layer, take one out, or swap two of them."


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

    def __call__(self, x):
        parts, mask = jnp.split(self.attn.c_attn(self.ln_1(x)), 3, -1), nnx.make_causal_mask(x[..., 0])
        query, key, value = (part.reshape(*x.shape[:-1], self.heads, -1) for part in parts)
        x = x + self.attn.c_proj(nnx.dot_product_attention(query, key, value, mask=mask).reshape(x.shape))
        return x + self.mlp(self.ln_2(x))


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
        {"embed": embed, "h": blocks, "ln_f": layer_norm(config, rngs), "head": embed.wte.attend}
    )
    names = {p: p.removeprefix("embed/").replace("/", ".").rpartition(".") for p in ls.parameters(model)}
    weights = reference.transformer.state_dict()
    ls.assign(
        model, {p: weights[f"{n[0]}.{'bias' if n[2] == 'bias' else 'weight'}"] for p, n in names.items()}
    )
    return model


@ls.jit
def patched(model, tokens, clean, chosen):
    """The last logits, with the clean run's outputs in the blocks and at the tokens that are chosen."""
    patch = {
        p: lambda h, p=p, at=at: jnp.where(at[:, None], clean[p], h)
        for p, at in zip(clean, chosen, strict=True)
    }
    return ls.capture(model, "h/*", patch)(tokens)[0][0, -1]


def sweep(model, reference, tokenizer, path):
    clean, corrupt = (np.array([tokenizer.encode(prompt)]) for prompt in PROMPTS)
    (mary, john), seen = tokenizer.encode(" Mary John"), ls.capture(model, "h/*")(clean)[1]
    choices = np.eye(len(seen) * clean.size, dtype=bool).reshape(len(seen), clean.size, len(seen), clean.size)
    logits = np.array([[patched(model, corrupt, seen, chosen) for chosen in row] for row in choices])

    kept, at = [], torch.tensor(choices[2, 9, 2])[:, None]
    with (
        torch.no_grad(),
        reference.transformer.h[2].register_forward_hook(
            lambda _, __, h: kept.append(h) or torch.where(at, kept[0], h)
        ),
    ):
        expected = [reference(torch.tensor(tokens)).logits[0, -1].numpy() for tokens in (clean, corrupt)][1]
    print(f"patched logits differ from PyTorch's hooks by {np.abs(logits[2, 9] - expected).max():.1e}")

    figure, axes = plt.subplots(figsize=(8, 4))
    figure.colorbar(axes.imshow(logits[..., mary] - logits[..., john]), label="logit of Mary minus John")
    axes.set_xticks(range(clean.size), [tokenizer.decode(token) for token in corrupt[0]], rotation=60)
    axes.set(ylabel="block", title='Patching in one output of the run where "John gave"')
    common.save_plot(figure, path)


def with_adapters(model):
    targets, rngs = ls.layers(model, "h/*/attn/c_attn").items(), nnx.Rngs(0)
    ls.replace(
        model, {p: nnx.LoRA(t.in_features, 4, t.out_features, base_module=t, rngs=rngs) for p, t in targets}
    )
    return model


def loss_fn(model, tokens):
    return optax.softmax_cross_entropy_with_integer_labels(model(tokens)[:, :-1], tokens[:, 1:]).mean()


if __name__ == "__main__":
    out = common.parser(__doc__).parse_args().out
    reference, tokenizer = (
        AutoModelForCausalLM.from_pretrained(NAME).eval(),
        AutoTokenizer.from_pretrained(NAME),
    )
    model, data = converted(reference), (np.array([tokenizer.encode(TEXT)]),)
    sweep(model, reference, tokenizer, out / "gpt2_surgery.png")

    optimizer = ls.Optimizer(with_adapters(model), optax.adam(1e-3), wrt=nnx.LoRAParam)
    first = ls.fit(model, loss_fn, data, optimizer, steps=20)["loss"][0]
    ls.save(out / "adapters.safetensors", ls.parameters(model, nnx.LoRAParam))
    ls.assign(base := with_adapters(converted(reference)), out / "adapters.safetensors", strict=False)
    trained, loaded = (ls.evaluate(net, loss_fn, data)["loss"] for net in (model, base))
    print(f"loss {first:.2f} -> {trained:.2f}, and {loaded:.2f} with the saved adapters on a new base")
