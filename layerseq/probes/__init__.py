"""Hooks around the layers of a running model."""
