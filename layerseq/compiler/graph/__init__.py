"""Takes module graphs apart into arrays and an exact description, and writes changes back."""
