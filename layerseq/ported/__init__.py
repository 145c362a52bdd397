"""The layers that `from_torch` builds where Flax's differ from PyTorch's. They need no PyTorch."""
