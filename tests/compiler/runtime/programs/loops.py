"""The programs' loops, in plain Python. Each gives an array, or a list with one for each layer."""

import jax
import jax.numpy as jnp

IGNORED = 1  # The loss ignores this one of a list of outputs.


def loss_of(outputs):
    if not isinstance(outputs, list):
        return jnp.log1p(jnp.mean(outputs**2))
    return sum(loss_of(output) for position, output in enumerate(outputs) if position != IGNORED)


def with_slope(slope, reverse=False):
    """The identity, with another derivative."""
    if reverse:
        function = jax.custom_vjp(lambda x: x)
        function.defvjp(lambda x: (x, None), lambda _, g: (slope * g,))
    else:
        function = jax.custom_jvp(lambda x: x)
        function.defjvp(lambda primals, tangents: (primals[0], slope * tangents[0]))
    return function


def shared_helper(value):
    """Calls one jitted function both directly and inside a custom rule, where its float cannot be reached."""
    helper = jax.jit(lambda x: jnp.sin(value * x))
    straight_through = jax.custom_jvp(lambda x: helper(x))
    straight_through.defjvp(lambda primals, tangents: (straight_through(*primals), tangents[0]))
    return lambda x: (helper(x) + straight_through(x)) / 2


def chain(layers, x):
    for layer in layers:
        x = layer(x)
    return x


def twice(layers, x):
    return chain(layers, chain(layers, x))


def twice_in_a_scan(layers, x):
    """JAX gives the first carry a derivative too, so this is not finite everywhere that `twice` is."""
    return jax.lax.scan(lambda h, _: (chain(layers, h), None), jnp.asarray(x), length=2)[0]


def every_output(layers, x):
    outputs = []
    for layer in layers:
        x = layer(x)
        outputs.append(x)
    return outputs


def skips(layers, x):
    kept = every_output(layers[: len(layers) // 2], x)
    x = kept[-1]
    for layer in layers[len(layers) // 2 :]:
        x = layer(x + 0.5 * kept.pop() if kept else x)
    return x


def two_back(layers, x):
    before = x
    for layer in layers:
        before, x = x, layer(x) - 0.5 * before
    return x


def running_sum(layers, x):
    total = 0.0
    for layer in layers:
        x = layer(x)
        total += x.mean()
    return x + total


def injected(layers, x):
    h = x
    for layer in layers:
        h = layer(h) + 0.1 * x
    return h


def gated_norms(layers, x):
    """One branch is switched off. Its norm has no derivative, and is the one that the loss ignores."""
    norms = []
    for position, layer in enumerate(layers):
        branch = (0.0 if position == IGNORED else 0.5) * layer(x)
        x = x + branch
        norms.append(jnp.linalg.norm(branch))
    return norms


def late_rule(layers, x):
    """Each rule reads the loop's variable, which has moved on if the rule is called after the loop."""
    for depth, layer in enumerate(layers):
        rule = jax.custom_jvp(lambda x: x)
        rule.defjvp(lambda primals, tangents: (primals[0], (1 + 0.1 * depth) * tangents[0]))  # noqa: B023
        x = rule(layer(x))
    return x


# For the first four, `actual.py` uses the container's own methods.
LOOPS = {
    "call": chain,
    "twice": twice,
    "in a scan": twice_in_a_scan,
    "activations": lambda layers, x: sum(every_output(layers, x)[::2]),
    "chain": chain,
    "reversed": lambda layers, x: chain(layers[::-1], x),
    "every other": lambda layers, x: chain(layers[::2], x),
    "side by side": lambda layers, x: sum(layer(x) for layer in layers),
    "unread tail": lambda layers, x: every_output(layers, x)[len(layers) // 2],
    "every output": every_output,
    "skips": skips,
    "two back": two_back,
    "running sum": running_sum,
    "injected": injected,
    "gated norms": gated_norms,
    "late rule": late_rule,
}
