"""Paths as addresses: finding, replacing, loading and probing layers."""
