"""Finds runs of like layers, stacks their arrays and scans over them. Knows layers, not containers."""
