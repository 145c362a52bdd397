"""`fit`, ensembles, batching, meshes and history."""
