"""Layers with the faults that people report. `FAULTS` has each under the law that must catch it."""

import weakref

import jax
import jax.experimental
import jax.numpy as jnp
import numpy as np
from flax import nnx


class Layer(nnx.Module):
    """A sound layer of width 4, whose `act` the others replace."""

    def __init__(self, rngs):
        self.linear = nnx.Linear(4, 4, rngs=rngs)

    def __call__(self, x):
        return self.act(self.linear(x))

    def act(self, h):
        return jnp.tanh(h)


def acting(name, function):
    return type(name, (Layer,), {"act": lambda self, h: function(h), "__module__": __name__})


def with_slope(function, slope):
    rule = jax.custom_jvp(function)
    rule.defjvps(lambda dx, y, x: slope(x) * dx)
    return rule


def with_pullback(function, pullback):
    rule = jax.custom_vjp(function)
    rule.defvjp(lambda x: (function(x), x), lambda x, g: (pullback(x, g),))
    return rule


def soft(x):
    return jax.nn.softmax(x)


def norm(h):
    return jnp.linalg.norm(h, axis=-1, keepdims=True)


class MovesInEval(Layer):
    def __init__(self, rngs):
        super().__init__(rngs)
        self.mean = nnx.BatchStat(jnp.zeros(4))

    def act(self, h):
        self.mean[...] = 0.9 * self.mean[...] + 0.1 * h.mean(0)
        return h


class CountsInPython(Layer):
    def __init__(self, rngs):
        super().__init__(rngs)
        self.calls = 0

    def act(self, h):
        self.calls += 1
        return h


class AlwaysDrops(Layer):
    def __init__(self, rngs):
        super().__init__(rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)

    def act(self, h):
        return self.dropout(h, deterministic=False)


class AlwaysUsesBatchStatistics(Layer):
    def __init__(self, rngs):
        super().__init__(rngs)
        self.norm = nnx.BatchNorm(4, rngs=rngs)

    def act(self, h):
        return self.norm(h, use_running_average=False)


class ForgetsBias(Layer):
    def __init__(self, rngs):
        super().__init__(rngs)
        self.shift = nnx.Param(jnp.zeros(4))


class DropsResult(Layer):
    def __init__(self, rngs):
        super().__init__(rngs)
        self.norm = nnx.LayerNorm(4, rngs=rngs)

    def act(self, h):
        self.norm(h)
        return h


class HidesLayer(Layer):
    def __init__(self, rngs):
        super().__init__(rngs)
        hidden = nnx.Linear(4, 4, rngs=rngs)
        self.function = lambda h: hidden(h)

    def act(self, h):
        return self.function(h)


class KeepsFloat32Table(Layer):
    def __init__(self, rngs):
        super().__init__(rngs)
        self.table = jnp.linspace(0, 1, 4, dtype=jnp.float32)

    def act(self, h):
        return h + self.table


class ClosesOverItself(Layer):
    def __init__(self, rngs):
        super().__init__(rngs)
        self.gain = nnx.Param(jnp.ones(4))
        self.scaled = lambda h: self.gain[...] * h

    def act(self, h):
        return self.scaled(h)


class DrawsFromNumPy(Layer):
    def __init__(self, rngs):
        super().__init__(rngs)
        self.deterministic = False

    def act(self, h):
        if self.deterministic:
            return h
        return h + np.random.default_rng().normal(size=h.shape).astype(h.dtype)


class KeepsASlot(Layer):
    def __init__(self, rngs):
        super().__init__(rngs)
        self.settings = Settings()
        self.settings.gain = 2.0

    def act(self, h):
        return h * self.settings.gain


TABLE = weakref.WeakKeyDictionary()


class Settings:
    """Its value lies in a table beside it, where no file finds it."""

    @property
    def gain(self):
        return TABLE.get(self, 1.0)

    @gain.setter
    def gain(self, value):
        TABLE[self] = value


def logs_in_order(h):
    jax.experimental.io_callback(lambda: None, None, ordered=True)
    return h


def float32_carry(h):
    return jax.lax.scan(lambda total, column: (total + column, total), jnp.zeros(len(h), jnp.float32), h.T)[
        1
    ].T


stop = jax.lax.stop_gradient
FAULTS = {
    "finite": [
        acting("NormAtZero", lambda h: h / (norm(h) + 1e-6)),
        acting("NaNBehindWhere", lambda h: jnp.where(h > 0, jnp.sqrt(h), 0)),
        acting("DividesBehindWhere", lambda h: jnp.where(h == 0, 1, jnp.sin(h) / h)),
        acting("OverflowsBehindWhere", lambda h: jnp.where(h > 0, h, jnp.exp(1000 * h) - 1)),
        acting("LogOfZero", lambda h: jnp.log(jnp.abs(h))),
        acting("StdOfAConstantRow", lambda h: h / (h.std(-1, keepdims=True) + 1e-5)),
    ],
    "eval": [MovesInEval, CountsInPython, AlwaysDrops, AlwaysUsesBatchStatistics],
    "batch": [
        acting("SoftmaxOverExamples", lambda h: jax.nn.softmax(h, axis=0)),
        acting("MeanOfAll", lambda h: h - h.mean()),
        acting("ReshapeForTranspose", lambda h: h.reshape(4, -1).T),
        acting("CumsumOverExamples", lambda h: jnp.cumsum(h, 0)),
    ],
    "gradients": [
        acting("OnePercentForward", with_slope(jnp.sin, lambda x: 1.01 * jnp.cos(x))),
        acting("OnePercentBackward", with_pullback(jnp.sin, lambda x, g: 1.01 * g * jnp.cos(x))),
        acting("DiagonalSoftmax", with_pullback(soft, lambda x, g: g * soft(x) * (1 - soft(x)))),
        acting("StopsItsMean", lambda h: h - stop(h.mean(-1, keepdims=True))),
        acting("SoftplusWrongAtZero", lambda h: jnp.maximum(h, 0) + jnp.log1p(jnp.exp(-jnp.abs(h)))),
    ],
    "second_order": [
        acting("ConstantSlope", with_slope(jnp.sin, lambda x: stop(jnp.cos(x)))),
        acting("ConstantResidual", with_pullback(jnp.sin, lambda x, g: g * jnp.cos(stop(x)))),
    ],
    "used": [ForgetsBias, DropsResult, HidesLayer],
    "dtype": [
        acting("NumPyScale", lambda h: h / np.sqrt(np.float32(4))),
        acting("Float32Zeros", lambda h: h + jnp.zeros(h.shape)),
        acting("Float32Carry", float32_carry),
        KeepsFloat32Table,
    ],
    "jit": [
        acting("BranchesOnAValue", lambda h: h if h.sum() > 100 else 2 * h),
        acting("IndexesByAMask", lambda h: h.at[h > 100].multiply(2) + 0 * h[h > 100].sum()),
    ],
    "stack": [ClosesOverItself],
    "remat": [acting("LogsInOrder", logs_in_order)],
    "save": [KeepsASlot],
}
