"""Each thing that layerseq needs of JAX, Flax or Optax and that is not stable API.

`tests/upstream` has a test for each, which fails when it moves.
"""
