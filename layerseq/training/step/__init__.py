"""Takes compiled steps on a chunk of batches, and holds the arrays meanwhile. It knows no epochs."""
