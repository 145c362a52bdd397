"""One run of `fit`: its schedule, validation and callbacks, its history, stopping, and resuming."""
