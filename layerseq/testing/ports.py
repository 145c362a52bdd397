"""`check_port`."""

from typing import Any

from flax import nnx

from layerseq.addressing.finding import layers
from layerseq.containers.selection import Where
from layerseq.errors import BadTypeError, BadValueError
from layerseq.inspection.observe import require_callable
from layerseq.ported.protocol import TorchModule, is_torch_module
from layerseq.porting.from_torch import comparable


def check_port(
    model: nnx.Module,
    module: TorchModule,
    x: Any,
    *inputs: Any,
    channels_last: bool = False,
    skip: Where = (),
    rtol: float | None = None,
    **kwargs: Any,
) -> list[str]:
    """Raises an `AssertionError` that names the first layer whose output differs from a PyTorch module's.

    ```python
    ls.assign(model, module, layout="torch")
    testing.check_port(model, module, x)
    ```

    Both run in eval mode, and are left as they were. A layer is compared with the module at the same path,
    with its channels first or last, and so is the whole model. Norms must have the same epsilon too.

    Args:
        model: Any callable NNX module.
        module: The `torch.nn.Module` that it is a port of.
        x: An input, as PyTorch takes it.
        *inputs: Further arguments for both.
        channels_last: Whether the model has axis 1 at the end, as Flax's convolutions do, in an input and an
            output of three axes or more.
        skip: Layers that differ on purpose from the module of their name, as for `ls.layers`.
        rtol: How far an output may be off, relative to its size. None allows for rounding: 2.4e-5 in float32.
        **kwargs: Keywords for both.

    Returns:
        The paths of the layers that were compared, beside the whole.
    """
    if is_torch_module(model):
        raise BadTypeError("the NNX model comes first, and PyTorch's module second.")
    require_callable(model)
    original = comparable(module)
    if rtol is not None and not 0 <= rtol < 1:
        raise BadValueError(f"rtol must be at least 0 and below 1, got {rtol}.")
    skipped = list(layers(model, skip)) if skip else []
    from layerseq.porting import first_difference  # It imports PyTorch, which is an extra.

    try:
        return first_difference.compare(
            model, original, (x, *inputs), kwargs, channels_last=channels_last, skip=skipped, rtol=rtol
        )
    except first_difference.DifferenceError as error:
        raise AssertionError(f"{error.finding} {error.cause}") from None
