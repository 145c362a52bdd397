"""From the data that users have to chunks of batches. It knows no models."""
