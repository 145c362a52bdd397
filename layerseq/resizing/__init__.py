"""Edits of width: finds the arrays that carry a layer's units, and prunes, grows or resets them."""
