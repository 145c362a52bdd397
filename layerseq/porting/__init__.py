"""Brings a PyTorch model along, and compares a port with it."""
