"""Finds the repeats in a trace, and replaces them with scans. It knows nothing of modules."""
