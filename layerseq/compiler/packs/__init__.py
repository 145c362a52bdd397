"""Packs: like arrays of like layers, stacked. Which are packed, and how rows become packs."""
