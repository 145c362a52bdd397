"""`jit`: packs on entry, writes back on exit, and caches between calls."""
