"""Tangents, the differentiating transforms, and finding what a loss did not use."""
