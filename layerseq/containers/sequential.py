"""`Sequential`, `Residual` and the fold that they share."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import jax

from layerseq import paths
from layerseq.arrays import PyTree, describe
from layerseq.compiler import Fold
from layerseq.containers import channels
from layerseq.containers.calls import called, inside_layer
from layerseq.containers.keywords import require_takers
from layerseq.containers.layer_list import LayerList
from layerseq.errors import BadValueError
from layerseq.packing import Pack, Remat, require_pack
from layerseq.paths import Keywords, Label, Layer

Carry = TypeVar("Carry")
Result = TypeVar("Result")


class Chain(LayerList):
    """A list of layers that run one after another."""

    def __init__(self, *layers: Any, remat: Remat = None, pack: Pack = "auto"):
        super().__init__(*layers)
        self.remat = remat
        self.pack = pack

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "remat" and not (value is None or callable(value) or value in ("layer", "sqrt")):
            raise BadValueError(
                f"remat must be None, 'layer', 'sqrt' or a jax.checkpoint policy; got {value!r}."
            )
        if name == "pack":
            require_pack(value)
        super().__setattr__(name, value)

    def _run(self, x: PyTree, kwargs: Keywords) -> PyTree:
        require_takers(self, kwargs)
        return _fold(self, paths.layers_of(self), x, functools.partial(_call, kwargs))

    def differentiable_reduce(self, initial: Carry, step: Callable[[Carry, Any], Carry]) -> Carry:
        """The left fold of `step(carry, layer)` over the layers, packed and rematerialised like a call.

        >>> model = ls.Sequential(lambda x: x + 1, lambda x: x * 2)
        >>> model.differentiable_reduce(3, lambda carry, layer: layer(carry))
        8

        Args:
            initial: The first carry, which may be any pytree.
            step: A function of `(carry, layer)` that gives the next carry.
        """
        return differentiable_reduce(self, initial, step)

    def differentiable_map(self, fn: Callable[[Any], Result]) -> list[Result]:
        """`[fn(layer) for layer in self]`.

        Args:
            fn: A function of one layer.
        """
        return [fn(layer) for layer in self]

    def activations(self, x: PyTree, /, **kwargs: Any) -> list[Any]:
        """The output of every layer.

        >>> ls.Sequential(lambda x: x + 1, lambda x: x * 2).activations(3)
        [4, 8]

        Args:
            x: The input.
            **kwargs: Keywords, which are routed as in a call.
        """
        require_takers(self, kwargs)
        outputs: list[PyTree] = []
        _fold(self, paths.layers_of(self), x, functools.partial(_collect, outputs, kwargs))
        return outputs


class Sequential(Chain):
    """A list of layers, applied in order. It is a plain NNX module and a `MutableSequence`.

    >>> rngs = nnx.Rngs(0)
    >>> model = ls.Sequential(nnx.Linear(2, 8, rngs=rngs), nnx.relu)
    >>> model.append(nnx.Linear(8, 1, rngs=rngs), name="head")
    >>> model(jnp.ones((5, 2))).shape
    (5, 1)

    A keyword of a call goes to every layer that has a parameter of that name, or `**kwargs`. An index may
    be a position, a name or a path. Slices, `+`, `*` and `copy` give new containers that share the layers, so
    `block * 3` ties its weights.

    Args:
        *layers: Layers, one iterable of layers, or one dict of name to layer.
        remat: What the backward pass recomputes to save memory: None, "layer", "sqrt" or a `jax.checkpoint`
            policy.
        pack: When `ls.jit` and `ls.fit` scan over like layers: "auto" (where it pays), True (wherever it is
            exact) or False.

    Raises:
        BadTypeError: If a layer is not callable.
    """

    def __call__(self, x: PyTree, /, **kwargs: Any) -> PyTree:
        return self._run(x, kwargs)

    def _empty(self) -> "Sequential":
        return Sequential(remat=self.remat, pack=self.pack)


class Residual(Chain):
    """`x + Sequential(*layers)(x)`, leaf by leaf if `x` is a pytree.

    >>> ls.Residual(lambda x: x * 2)(3)
    9

    It takes the arguments of `Sequential`, and is edited like one.
    """

    def __call__(self, x: PyTree, /, **kwargs: Any) -> PyTree:
        y = self._run(x, kwargs)
        structures = {jax.tree.structure(x), jax.tree.structure(y)}
        if len(structures) > 1:
            raise BadValueError(f"Residual cannot add its layers' output {describe(y)} to {describe(x)}.")
        total = jax.tree.map(lambda a, b: a + b, x, y)
        channels.note_merge([y], total)
        return total

    def _empty(self) -> "Residual":
        return Residual(remat=self.remat, pack=self.pack)


def differentiable_reduce(
    layers: Iterable[Any], initial: Carry, step: Callable[[Carry, Any], Carry]
) -> Carry:
    """The left fold of `step(carry, layer)` over any sequence of layers.

    >>> ls.differentiable_reduce([jnp.square, jnp.negative], 3, lambda carry, layer: layer(carry)).item()
    -9

    Args:
        layers: Any iterable of layers.
        initial: The first carry, which may be any pytree.
        step: A function of `(carry, layer)` that gives the next carry.

    Returns:
        The last carry.
    """
    return _fold(layers, list(layers), initial, step)


def _call(kwargs: Keywords, x: PyTree, layer: Layer) -> PyTree:
    return called(layer, x, kwargs)


def _collect(outputs: list[PyTree], kwargs: Keywords, x: PyTree, layer: Layer) -> PyTree:
    outputs.append(_call(kwargs, x, layer))
    return outputs[-1]


def _fold(
    container: Iterable[Any], layers: list[Any], carry: PyTree, step: Callable[[Any, Any], Any]
) -> PyTree:
    """The plain loop that defines every result. Its scopes show the compiler where each layer begins."""
    labels: Sequence[Label] = range(len(layers))
    if isinstance(container, paths.Container):
        labels = paths.labels_of(container)
    if isinstance(container, Chain):
        fold = Fold(len(layers), container.pack, container.remat)
    else:
        fold = Fold(len(layers))

    def run_layers(carry: PyTree, positions: range) -> PyTree:
        for position in positions:
            layer = layers[position]
            with inside_layer(container, labels[position], layer, carry, fold.named):
                carry = fold.run_layer(functools.partial(step, carry, layer), reach=(carry, layer, step))
        return carry

    for segment in fold.segments():
        reach = carry, layers[segment.start : segment.stop], step
        carry = fold.run_segment(functools.partial(run_layers, carry, segment), reach)
    return carry
