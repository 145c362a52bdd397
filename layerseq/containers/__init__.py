"""`Sequential`, the branching containers, keyword routing and `mlp`."""
