"""`from_torch`: ports a PyTorch module, and checks the port against it.

`import layerseq` loads this file, and PyTorch is optional. So the files that import PyTorch are imported only
inside the call.
"""

from typing import TYPE_CHECKING, Any, Literal, cast

import numpy as np
from flax import nnx

from layerseq.arrays import describe
from layerseq.containers.sequential import Sequential
from layerseq.errors import BadTypeError, BadValueError, UsageError, require_choice
from layerseq.upstream.packages import TorchModule, is_torch_module
from layerseq.upstream.traces import is_tracing

if TYPE_CHECKING:
    import torch


def from_torch(
    module: TorchModule,
    x: Any,
    rngs: nnx.Rngs | None = None,
    *,
    hooks: Literal["refuse", "ignore"] = "refuse",
) -> Sequential:
    """A `Sequential` that computes what a PyTorch module does, and trains as it does.

    ```python
    model = ls.from_torch(nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Flatten()), images)
    ```

    It has copies of the weights, and the same names, ties, frozen parameters and mode of each layer. The
    channels stay before the spatial axes. Each layer is compared with PyTorch's on `x`, in eval mode.

    Args:
        module: One whose `forward` takes a tensor through standard layers and functions, in a chain with
            skips and branches. It is left as it was.
        x: An input: a tensor, an array or a list. A few examples are enough.
        rngs: Where the random streams of dropout come from. With None, PyTorch's generator gives a seed, so
            they follow `torch.manual_seed`, and two ports have different masks.
        hooks: With "ignore", a module that has hooks is ported without them.

    Raises:
        BadTypeError: For any other module, or one that takes other steps in another mode or at another batch
            size. The message has its path, and the way to port it by hand.
        BadValueError: For a setting that cannot be ported, or a hook.
    """
    original = comparable(module)
    require_choice("hooks", hooks, "refuse", "ignore")
    if not isinstance(rngs, nnx.Rngs | None):
        raise BadTypeError(f"rngs must be an nnx.Rngs, such as nnx.Rngs(0); got {describe(rngs)}.")
    # These import PyTorch, which is an extra.
    from layerseq.porting import first_difference, modules, reference, variations, wiring
    from layerseq.porting.hooks import removed, require_none

    (example,), _ = first_difference.input_for(original, ((x,), {}))
    if not isinstance(example, np.ndarray):
        raise BadTypeError(f"from_torch ports a module that takes one tensor, but x is {describe(example)}.")
    conversion = modules.Conversion(original)
    with removed(original), variations.attributes_kept(original):
        program = variations.program_of(original, reference.as_tensor(example), conversion)
    model, _, originals = wiring.wired(program, conversion)
    assert isinstance(model, Sequential)
    if hooks == "refuse":  # Only now, since a layer with a hook for pruning or a norm has a better message.
        require_none(original)
    path_of = {layer: path for path, layer in reference.by_path(original)}
    names = {parts: path_of[layer] for parts, layer in originals.items() if path_of[layer]} | {(): ""}
    try:
        with removed(original), variations.attributes_kept(original):
            first_difference.compare(model, original, (example,), {}, names=names)
    except first_difference.DifferenceError as error:
        raise BadValueError(
            f"{error.finding} A replaced method, or integers that overflow, may change what PyTorch computes "
            "there. Remove the cause, or port that module by hand."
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
