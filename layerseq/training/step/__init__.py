"""What is computed on one batch, as plain Python that the compiler traces. It knows no epochs."""
