"""Owns packed state between compiled calls, and decides when to trace and to compile again."""
