"""`from_torch`: ports a PyTorch `nn.Sequential`, and checks the port against it.

`import layerseq` loads this file, and PyTorch is optional. So the files that import PyTorch are imported only
inside the call.
"""

from typing import TYPE_CHECKING, Any, cast

from flax import nnx

from layerseq.arrays import describe
from layerseq.containers.sequential import Sequential
from layerseq.errors import BadTypeError, BadValueError, UsageError
from layerseq.ported.protocol import TorchModule, is_torch_module
from layerseq.upstream.traces import is_tracing

if TYPE_CHECKING:
    import torch


def from_torch(module: TorchModule, x: Any, rngs: nnx.Rngs | None = None) -> Sequential:
    """A `Sequential` that computes what a PyTorch `nn.Sequential` does, and trains as it does.

    ```python
    model = ls.from_torch(nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Flatten()), images)
    ```

    It has copies of the weights, and the same names, ties, frozen parameters and mode of each layer. The
    channels stay before the spatial axes. Each layer is compared with PyTorch's on `x`, in eval mode.

    Args:
        module: Nested `nn.Sequential`s of linear layers, convolutions, embeddings, norms, pooling, flatten,
            dropout and activations. It is left as it was.
        x: An input: a tensor, an array or a list. A few examples are enough.
        rngs: Where the random streams of dropout come from. With None, PyTorch's generator gives a seed, so
            they follow `torch.manual_seed`, and two ports have different masks.

    Raises:
        BadTypeError: For any other module. The message has its path, and the way to port it by hand.
        BadValueError: For a setting that cannot be ported, or a hook that does more than look.
    """
    original = comparable(module)
    if not isinstance(rngs, nnx.Rngs | None):
        raise BadTypeError(f"rngs must be an nnx.Rngs, such as nnx.Rngs(0); got {describe(rngs)}.")
    # These import PyTorch, which is an extra.
    from layerseq.porting import first_difference, hooks, modules

    model, whole = modules.converted(original)
    (example,), _ = first_difference.input_for(whole, ((x,), {}))
    hooks.require_harmless(whole, example)
    try:
        with hooks.removed(whole):  # They may need gradients, and the comparison takes none.
            first_difference.compare(model, whole, (x,), {})
    except first_difference.DifferenceError as error:
        raise BadValueError(
            f"{error.finding} A method that was replaced may change what PyTorch computes there. "
            "Remove it, or port that module by hand."
        ) from None
    modules.add_dropout_streams(model, rngs)  # Last, so that a call that fails draws nothing.
    return model


def comparable(module: object) -> "torch.nn.Module":
    """`module`, or an error unless it is PyTorch's and there are values to compare."""
    if not is_torch_module(module):
        raise BadTypeError(
            f"the module must be a torch.nn.Module, got {describe(module)}. For a state_dict or a file, "
            'build the model, and call ls.assign(model, source, layout="torch").'
        )
    if is_tracing():
        raise UsageError("a port is compared by its values. Call this outside jit and other transforms.")
    return cast("torch.nn.Module", module)
