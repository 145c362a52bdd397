"""What layerseq asks of the compiler."""

import jax

from layerseq.upstream.traces import is_tracing


def compiler_options() -> dict[str, int] | None:
    """The options for a `jax.jit` that is called from here. JAX takes none inside another transform."""
    if is_tracing() or jax.default_backend() != "cpu":
        return None
    return {"xla_cpu_prefer_vector_width": 512}  # Otherwise XLA uses half the width of AVX-512.
