"""The version. It has a file of its own, since checkpoints record it."""

VERSION = "0.4.0"
