"""Runs calls of functions of modules: finds their state, traces them, holds arrays, and commits changes."""
