"""One run of `fit`: its schedule, validation and callbacks, its history, stopping, and resuming.

A run takes compiled steps from one *pause* to the next. A pause is where Python has its turn: it validates,
calls back and saves. A *member* is one model with its optimizer, and a *stopper* is an `EarlyStopping`.
"""
