"""Other ways to compute single operations, for which XLA's own code on a CPU is slow."""
