"""Each thing that layerseq needs of JAX, Flax, Optax or PyTorch and that is not stable API.

`tests/upstream` has a test for each, which fails when it moves.
"""
