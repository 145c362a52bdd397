"""State that is not finite for one step only."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import layerseq as ls
from layerseq.compiler.loop import loop_program
from tests.helpers import blocks, inputs, square

X = np.ones((16, 1), np.float32)
X[5] = 0
OPTIONS = {"batch_size": 1, "shuffle": False, "nonfinite": "skip"}


class Net(nnx.Module):
    def __init__(self):
        self.weight = nnx.Param(jnp.zeros(()))
        self.scale = nnx.BatchStat(jnp.full((), jnp.inf, jnp.float32))


def overwriting(model, x):
    model.scale[...] = 1 / x.max()
    return model.weight[...]


@pytest.mark.parametrize("members", [1, 2])
def test_an_overwritten_statistic_costs_its_step(members):
    models = [Net() for _ in range(members)]
    if members == 1:
        histories = [ls.fit(models[0], overwriting, (X,), optax.sgd(1.0), **OPTIONS)]
    else:
        histories = ls.fit_ensemble(models, overwriting, (X,), optax.sgd(1.0), **OPTIONS)
    assert [list(history.skipped) for history in histories] == [[5]] * members
    assert [model.weight[...] for model in models] == [-15] * members


def test_overwritten_optimizer_state_costs_its_step():
    def update(gradients, state, params=None):
        return jax.tree.map(lambda g: -jnp.ones_like(g), gradients), jax.tree.map(jnp.reciprocal, gradients)

    tx = optax.GradientTransformation(lambda params: jax.tree.map(jnp.zeros_like, params), update)
    history = ls.fit(Net(), lambda model, x: model.weight[...] * x.sum(), (X,), tx, **OPTIONS)
    assert list(history.skipped) == [5]


@pytest.mark.parametrize("tx", [optax.sgd(0.1, 0.9), optax.chain(optax.clip(1), optax.adamw(0.1))])
@pytest.mark.parametrize("pack", [False, True])
def test_parameters_and_moments_are_not_checked_at_each_step(tx, pack, monkeypatch):
    watched, overwritten = [], loop_program.overwritten
    monkeypatch.setattr(
        loop_program, "overwritten", lambda *given: watched.append(overwritten(*given)) or watched[-1]
    )
    model = blocks(4, pack=pack)
    ls.fit(model, square, (inputs(26, 4),), ls.Optimizer(model, tx, ema=0.9), batch_size=13)
    assert watched == [[]]
