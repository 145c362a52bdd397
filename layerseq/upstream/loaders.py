"""What PyTorch's DataLoader does between and within its passes. PyTorch need not be installed."""

from layerseq.upstream.packages import is_a


def starts_each_pass_afresh(data: object) -> bool:
    """Whether `data` is a DataLoader that keeps no workers, whose generators nobody can read."""
    return is_a(data, "torch", "DataLoader") and not getattr(data, "persistent_workers", False)


def batches_given_by(iterator: object) -> int | None:
    """How far a DataLoader's iterator is in its pass; None for any other.

    With persistent workers, `iter(loader)` rewinds the one iterator that the loader has, whoever is using it.
    """
    return getattr(iterator, "_num_yielded", None)
