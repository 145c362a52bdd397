"""The checkpoint file format. docs/internals/checkpoint-format.md describes it.

A file is safetensors, with the *architecture* as JSON in its header. That has a *record* for each *node* (a
module, a Variable or an optimizer), and an *entry* for each value. An entry is null, a bool, an int, a
string, or a list that begins with a *tag*, such as `["node", 3]`. An *opaque* entry stands for code that a
file cannot hold, such as a lambda.

`save_load.py` is the place to start. `encode.py` makes the architecture, `decode.py` builds a new object from
it, and `fill.py` loads it into an existing one.
"""
