"""Train and eval mode, as Flax's `train()` and `eval()` set them."""

from flax import nnx

MODE_FLAGS = ("deterministic", "use_running_average")


def is_evaluating(layer: object) -> bool | None:
    """Whether a layer itself is in eval mode; None if both modes are the same for it."""
    attributes = vars(layer) if isinstance(layer, nnx.Module) else {}
    flags = [attributes[name] for name in MODE_FLAGS if name in attributes]
    rate = attributes.get("rate", attributes.get("dropout_rate"))
    return (
        None
        if not flags or (isinstance(rate, int | float) and rate == 0)
        else all(flag is True for flag in flags)
    )
