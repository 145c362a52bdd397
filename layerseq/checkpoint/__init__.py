"""The checkpoint file format. docs/checkpoint-format.md describes it."""
