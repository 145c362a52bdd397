"""Repeats a traced step over many batches in one compiled call. It is what `fit` runs on."""
