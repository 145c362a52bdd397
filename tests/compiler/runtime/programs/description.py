"""What a generated program is, and how one is drawn.

A program is a list of layers, a loop over them, and a way to run that. It makes a few calls, and one change
before the last. `actual.py` runs it with layerseq, and `reference.py` without.
"""

import dataclasses
import random

import numpy as np
import optax

from tests.compiler.runtime.programs.loops import LOOPS

TRAINING = ("jit", "fit", "hold", "hold and copy")
HIGHER = ("grad of grad", "jvp of grad", "outer grad")
WAYS = (*TRAINING, "forward", "jvp", *HIGHER)

STATEFUL = ("dropout", "noise", "statistic")
FEATURES = ("number", "tie", "rule", "rules", "setting", "effect", *STATEFUL)
SETTINGS = ("setting", "loss weight", "attribute", "weight", "freeze", "eval")
EDITS = ("insert", "delete", "swap", "branch")

# Both have state and decay, so an idle parameter that is stepped shows, and so does state that is lost.
OPTIMIZERS = {
    "momentum": optax.chain(optax.add_decayed_weights(0.5), optax.sgd(0.1, momentum=0.9)),
    "adamw": optax.adamw(0.1, eps=1e-2, weight_decay=0.5),  # A small eps would magnify rounding errors.
}


@dataclasses.dataclass(frozen=True)
class Program:
    """Its repr is Python that makes it again."""

    layers: tuple[str, ...]  # The features of each, with spaces between them.
    way: str = "jit"
    loop: str = "call"
    holder: str = "ours"
    pack: bool | str = True
    remat: str | None = None
    switch: str | None = None  # "static" or "traced": the kind of index of a Switch after the layers
    change: str = "nothing"
    optimizer: str = "momentum"
    zero_row: bool = False
    sweep: bool = False  # Whether a like run came before, with another value of something that is not watched
    helper: bool = False  # Whether the input and the layers share a jitted function with that value

    def __repr__(self):
        changed = [
            field.name for field in dataclasses.fields(self) if getattr(self, field.name) != field.default
        ]
        return f"Program({', '.join(f'{name}={getattr(self, name)!r}' for name in changed)})"

    @property
    def calls(self):
        return 3 if self.way in TRAINING else 2

    def input(self):
        x = np.array([[0.3, -1.2], [0.9, 0.4], [-0.7, 0.6]])
        if self.zero_row:
            x[1] = 0
        return x

    def index(self, call):
        """The branch that a call takes."""
        is_changed = call == self.calls - 1 and self.change != "nothing"
        if is_changed and self.change == "branch":
            return 2
        if self.switch == "traced":
            return (call + 1) % 2
        return int(is_changed)  # A new static index costs a compilation, so it comes with the change.

    def features(self, number):
        """Those of a layer. Branches and inserted layers have numbers past the end."""
        if number < len(self.layers):
            return self.layers[number].split()
        # What a branch does to Python objects cannot depend on a traced index.
        return [feature for feature in self.layers[-1].split() if feature != "effect"]

    def build(self, side):
        """The list of layers, made by one of the two sides."""
        count = len(self.layers)
        layers = [side.layer(number) for number in range(count)]
        if self.switch:
            layers.append(side.switch([side.layer(count), side.layer(count + 1)]))
        return layers

    def apply_change(self, side):
        layers = side.layers
        new = len(self.layers) + 2
        match self.change:
            case "setting":
                side.world.settings.gain *= 0.5
            case "loss weight":
                side.world.weights[0] = 2.0
            case "attribute":
                layers[1].scale = -0.25
            case "weight":
                side.set_weight(layers[len(self.layers) - 1], np.eye(2))
            case "freeze":
                side.freeze(layers[0])
            case "eval":
                side.eval()
            case "insert":
                layers.insert(1, side.layer(new))
            case "delete":
                del layers[1]
            case "swap":
                layers[0], layers[2] = layers[2], layers[0]
            case "branch":
                layers[-1].append(side.layer(new))


def initial_weight(number):
    return np.sin(np.array([[1.0, 2.3], [3.7, 5.1]]) * (number + 1))


def scale_of(features, number):
    return 0.3 + 0.1 * number if "number" in features else 0.5


def slope_of(features, number):
    """The derivative of a layer's custom rule, or None if it has none."""
    if "rules" in features:
        return 1 + number // 3
    return 2 if "rule" in features else None


def draw(seed):
    """The program of a seed."""
    choices = random.Random(seed)
    way = choices.choice([*WAYS, "jit", "fit", "forward", "jvp", "jvp", "outer grad"])
    loop = choices.choice([*LOOPS, "call", "late rule", "gated norms"])
    if way == "outer grad":
        # Here the compiled function cannot know which of its outputs count.
        loop = choices.choice([loop, "gated norms"])
    if way == "outer grad" and loop == "late rule":
        loop = (
            "chain"  # Under `jax.jit` too, a rule that is first needed after the trace sees the last value.
        )

    change = _draw_change(choices, way)
    switch = choices.choice([None] * 10 + ["static", "traced"])
    if change == "branch":
        switch = choices.choice(["static", "traced", "traced"])

    program = Program(
        layers=_draw_layers(choices, way, loop),
        way=way,
        loop=loop,
        holder=choices.choice(["ours", "ours", "nnx.List", "nnx.Sequential"]),
        pack=choices.choice([True, True, True, "auto"]),
        remat=choices.choice([None, None, "layer", "sqrt"]),
        switch=switch,
        change=change,
        optimizer=choices.choice(["momentum", "momentum", "adamw"]),
        # The norm of a zero row has no derivative. An outer gradient asks for it, and so does a scan.
        zero_row=choices.random() < 0.7 and way != "outer grad" and loop != "in a scan",
        sweep=choices.random() < 0.06,
    )
    if choices.random() < 0.15:
        return dataclasses.replace(program, helper=True, sweep=choices.random() < 0.8)
    return program


def _draw_change(choices, way):
    """A change doubles a program's cost, so most go where an optimizer's state is at stake."""
    if way in TRAINING and choices.random() < 0.65:
        return choices.choice([*SETTINGS, *EDITS, *EDITS])
    if way in ("forward", "jvp", "outer grad") and choices.random() < 0.3:
        return choices.choice([change for change in (*SETTINGS, *EDITS) if change != "freeze"])
    return "nothing"


def _draw_layers(choices, way, loop):
    allowed = FEATURES
    if way in HIGHER or loop == "in a scan":  # Flax lets no Variable change inside a bare transform.
        allowed = [feature for feature in allowed if feature not in STATEFUL]
    if loop == "in a scan":  # JAX traces its body once.
        allowed = [feature for feature in allowed if feature != "effect"]
    shared = ["norm"] if choices.random() < 0.4 else []
    kinds = [" ".join(shared + choices.sample(allowed, choices.choice([0, 1, 1, 2, 3]))) for _ in range(2)]
    period = choices.choice([kinds[:1], kinds[:1], kinds[:1], kinds])
    repeats = choices.randint(3, 4) if len(period) == 1 else choices.choice([2, 2, 3])
    odd_one = choices.choice([[], [], [], kinds[1:]])
    return tuple(odd_one + period * repeats)
