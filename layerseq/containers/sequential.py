"""`Sequential`, `Residual` and the fold that they share."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import jax

from layerseq import paths
from layerseq.containers.calls import call_layer, inside_layer
from layerseq.containers.keywords import require_takers
from layerseq.containers.layer_list import LayerList
from layerseq.errors import BadValueError
from layerseq.graph.tracing import describe
from layerseq.packing.fold import Fold

Carry = TypeVar("Carry")
Result = TypeVar("Result")


class Chain(LayerList):
    """A list of layers that run one after another."""

    def __init__(self, *layers: Any, remat: Any = None, pack: bool | str = "auto"):
        super().__init__(*layers)
        self.remat = remat
        self.pack = pack

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "remat" and not (value is None or callable(value) or value in ("layer", "sqrt")):
            raise BadValueError(
                f"remat must be None, 'layer', 'sqrt' or a jax.checkpoint policy; got {value!r}."
            )
        if name == "pack" and not (isinstance(value, bool) or value == "auto"):
            raise BadValueError(f"pack must be 'auto', True or False; got {value!r}.")
        super().__setattr__(name, value)

    def _run(self, x: Any, kwargs: dict[str, Any]) -> Any:
        require_takers(self, kwargs)
        labels = paths.labels_of(self)

        def step(position: int, layer: Any, kwargs: dict[str, Any], x: Any) -> Any:
            return call_layer(self, labels[position], layer, x, kwargs)

        return Fold(paths.layers_of(self), step, kwargs, self.pack, self.remat, self)(x)

    def differentiable_reduce(self, initial: Carry, step: Callable[[Carry, Any], Carry]) -> Carry:
        """The left fold of `step(carry, layer)` over the layers, packed and rematerialised like a call.

        >>> model = ls.Sequential(lambda x: x + 1, lambda x: x * 2)
        >>> model.differentiable_reduce(3, lambda carry, layer: layer(carry))
        8
        """
        return differentiable_reduce(self, initial, step)

    def differentiable_map(self, fn: Callable[[Any], Result]) -> list[Result]:
        """`[fn(layer) for layer in self]`."""
        return [fn(layer) for layer in self]

    def activations(self, x: Any, /, **kwargs: Any) -> list[Any]:
        """The output of every layer. This always runs as a loop.

        >>> ls.Sequential(lambda x: x + 1, lambda x: x * 2).activations(3)
        [4, 8]
        """
        require_takers(self, kwargs)
        outputs = []
        for label, layer in zip(paths.labels_of(self), self, strict=True):
            x = call_layer(self, label, layer, x, kwargs)
            outputs.append(x)
        return outputs


class Sequential(Chain):
    """A list of layers, applied in order. It is a plain NNX module and a `MutableSequence`.

    >>> rngs = nnx.Rngs(0)
    >>> model = ls.Sequential(nnx.Linear(2, 8, rngs=rngs), nnx.relu)
    >>> model.append(nnx.Linear(8, 1, rngs=rngs), name="head")
    >>> model(jnp.ones((5, 2))).shape
    (5, 1)

    It takes layers, one iterable of layers, or one dict of name to layer. A keyword of a call goes to
    every layer that has a parameter of that name.

    `remat` is None, "layer", "sqrt" or a `jax.checkpoint` policy. `pack` says when `ls.jit` and
    `ls.fit` scan over like layers: "auto" (where it pays), True (wherever it is exact) or False.
    """

    def __call__(self, x: Any, /, **kwargs: Any) -> Any:
        return self._run(x, kwargs)

    def _empty(self) -> "Sequential":
        return Sequential(remat=self.remat, pack=self.pack)


class Residual(Chain):
    """`x + Sequential(*layers)(x)`, leaf by leaf if `x` is a pytree.

    >>> ls.Residual(lambda x: x * 2)(3)
    9
    """

    def __call__(self, x: Any, /, **kwargs: Any) -> Any:
        y = self._run(x, kwargs)
        if len({jax.tree.structure(x), jax.tree.structure(y)}) > 1:
            raise BadValueError(f"Residual cannot add its layers' output {describe(y)} to {describe(x)}.")
        return jax.tree.map(lambda a, b: a + b, x, y)

    def _empty(self) -> "Residual":
        return Residual(remat=self.remat, pack=self.pack)


def differentiable_reduce(
    layers: Iterable[Any], initial: Carry, step: Callable[[Carry, Any], Carry]
) -> Carry:
    """The left fold of `step(carry, layer)` over any sequence of layers.

    >>> ls.differentiable_reduce([jnp.square, jnp.negative], 3, lambda carry, layer: layer(carry)).item()
    -9
    """
    items = list(layers)
    labels = paths.labels_of(layers) if isinstance(layers, paths.Container) else range(len(items))

    def apply(position: int, layer: Any, step: Callable[[Carry, Any], Carry], carry: Carry) -> Carry:
        with inside_layer(layers, labels[position], layer, carry):
            return step(carry, layer)

    if isinstance(layers, Chain):
        return Fold(items, apply, step, layers.pack, layers.remat, layers)(initial)
    return Fold(items, apply, step, owner=layers)(initial)
