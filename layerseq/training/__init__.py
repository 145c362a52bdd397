"""`fit` and its kin. `data` makes batches, `step` computes on one, and `run` decides what comes when."""
