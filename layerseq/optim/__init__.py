"""`Optimizer`, and running an Optax update over packs."""
