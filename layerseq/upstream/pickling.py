"""Lets JAX's own functions be pickled by name, as any other function is.

`jnp.tanh` and `jax.nn.relu` are wrappers that pickle the function inside them. That one's name leads back to
the wrapper, so `pickle` refuses it, and with it every model that has such an activation.
"""

import copyreg
import pkgutil
import sys
from typing import Any

import jax
import jax.numpy as jnp

_WRAPPERS = (type(jax.jit(abs)), jax.custom_jvp, jax.custom_vjp, jnp.ufunc)
_HOMES = ("jax.numpy", "jax.numpy.linalg", "jax.nn", "jax.lax", "jax.scipy.special")


def _reduce(function: Any) -> Any:
    name = getattr(function, "__name__", "")
    for home in _HOMES:
        if vars(sys.modules.get(home, jax)).get(name) is function:
            return pkgutil.resolve_name, (f"{home}:{name}",)
    return function.__reduce_ex__(2)  # What `pickle` does by itself


def register() -> None:
    """Tells `pickle` and `copy`."""
    for wrapper in _WRAPPERS:
        copyreg.dispatch_table.setdefault(wrapper, _reduce)
