"""What a Variable holds while `fit` has its array."""

from typing import Any, NoReturn

from layerseq.errors import UsageError


class Released:
    """Refuses every use, so that nothing reads stale weights."""

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise UsageError(
            "fit holds this model's arrays while it runs, so they cannot be read here. Read them in a "
            "callback, or write the loop with ls.jit. If fit has ended, a failure on the device lost them."
        )

    __array__ = __jax_array__ = __getitem__ = __setitem__ = __len__ = __iter__ = _refuse
    __bool__ = __float__ = __int__ = __neg__ = __lt__ = __gt__ = __pow__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = _refuse
    __truediv__ = __rtruediv__ = __matmul__ = __rmatmul__ = _refuse

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        self._refuse()

    def __repr__(self) -> str:
        return "<array held by fit>"


RELEASED = Released()
