"""`data` makes batches, `trainer` takes steps on them, and `run` decides what comes when."""
