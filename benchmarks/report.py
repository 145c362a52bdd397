"""Benchmark results as Markdown tables and a plot."""

import matplotlib.pyplot as plt

WAYS = {
    "layerseq_fit": "ls.fit",
    "layerseq_jit": "ls.jit",
    "nnx_jit": "nnx.jit",
    "nnx_flat": "NNX, flat leaves",
    "equinox": "Equinox",
    "pytorch": "PyTorch",
    "hand_scan": "hand-stacked scan",
}
# For each figure: its title, and the factor from what was measured to what is shown.
FIGURES = {
    "first": ("first step (s)", 1),
    "step": ("steady step (ms)", 1e3),
    "memory": ("peak memory (MB)", 1),
    "call": ("fixed cost of a call (s)", 1),
    "temporary": ("temporary memory (MB)", 1),
    "extra": ("extra memory (MB)", 1),
    "seconds": ("time (s)", 1),
}


def _table(header, rows):
    return "\n".join("| " + " | ".join(row) + " |" for row in [header, ["---"] * len(header), *rows])


def _cell(figures, name, limit):
    if figures is None:
        return f"over {limit} s"
    value = figures[name] * FIGURES[name][1]
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def tables(results, limit):
    """One table per figure for the parts that cross ways with shapes, and one for each other part."""
    sections = []
    for part, cases in results.items():
        if part in ("steps", "depth"):
            shapes = dict.fromkeys(case.split()[1] for case in cases)
            for name in ("first", "step", "memory"):
                rows = [[s, *(_cell(cases[f"{way} {s}"], name, limit) for way in WAYS)] for s in shapes]
                sections.append(
                    f"### {part}: {FIGURES[name][0]}\n\n{_table(['shape', *WAYS.values()], rows)}"
                )
        else:
            names = list(next(filter(None, cases.values()), {}))
            rows = [[case, *(_cell(found, name, limit) for name in names)] for case, found in cases.items()]
            sections.append(f"### {part}\n\n{_table(['case', *(FIGURES[name][0] for name in names)], rows)}")
    return "\n\n".join(sections) + "\n"


def plot(cases, depths, path):
    figure, panels = plt.subplots(1, 2, figsize=(10, 4))
    for axes, name in zip(panels, ("first", "step"), strict=True):
        title, factor = FIGURES[name]
        for way, label in WAYS.items():
            points = [(d, found[name] * factor) for d in depths if (found := cases[f"{way} {d}x64x32"])]
            style = "o-" if way.startswith("layerseq") else ".--"
            axes.loglog(*zip(*points, strict=True), style, label=label)
        axes.set(xlabel="blocks of width 64, batch 32", ylabel=title)
        axes.set_xticks(depths, map(str, depths))
        axes.set_xticks([], minor=True)
    panels[1].legend(fontsize=8)
    figure.tight_layout()
    figure.savefig(path, dpi=100)
