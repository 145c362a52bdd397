"""Two sibling MLPs, of which only the first is called. The second has a tangent, and does not move."""

import jax
import numpy as np
import optax
from flax import nnx

import layerseq as ls


class Siblings(nnx.Module):
    def __init__(self, rngs):
        self.net_a = ls.mlp([100, 200, 10], rngs=rngs)
        self.net_b = ls.mlp([100, 200, 10], rngs=rngs)

    def __call__(self, x):
        return self.net_a(x)


@ls.jit
def step(model, optimizer, x):
    loss, tangent = ls.value_and_grad(lambda model: (model(x) ** 2).mean())(model)
    optimizer.update(model, tangent)
    return loss, tangent


def main():
    model, x = Siblings(nnx.Rngs(0)), jax.random.normal(jax.random.key(1), (50, 100))
    optimizer, before = ls.Optimizer(model, optax.adam(1e-3)), ls.parameters(model.net_b)
    results = [step(model, optimizer, x) for _ in range(40)]
    (first, _), (last, tangent) = results[0], results[-1]

    print(ls.summary(model, x, tangent=tangent))
    print(f"loss: {first:.4f} -> {last:.4f}")
    print(f"unused: {', '.join(sorted(tangent.unused))}")
    kept = all(np.array_equal(before[path], now) for path, now in ls.parameters(model.net_b).items())
    print(f"net_b kept its bits: {kept}")


if __name__ == "__main__":
    main()
