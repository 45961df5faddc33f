"""Draws the README's chart from the results of `benchmarks.engines`."""

import matplotlib
from matplotlib.figure import Figure

OURS, THEIRS = "#0b6e99", "#b4bcc4"


def draw(results, title, path):
    """`results` has each corpus's MB/s by library."""
    first = next(iter(results.values()))
    names = sorted(first, key=first.get)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "raytok", "font.size": 9}):
        figure = Figure((8, 2.4), layout="constrained")
        panels = figure.subplots(1, len(results), sharex=True, sharey=True)
        for panel, (corpus, speeds) in zip(panels, results.items(), strict=True):
            colours = [OURS if name.startswith("raytok") else THEIRS for name in names]
            bars = panel.barh(names, [speeds.get(name, 0) for name in names], color=colours)
            panel.bar_label(bars, fmt=lambda speed: f"{speed:.{int(speed < 10)}f}", padding=3)
            panel.set_title(corpus, loc="left", fontsize=9)
            panel.set(xticks=[], xmargin=0.15, frame_on=False)
            panel.tick_params(length=0)
        figure.suptitle(title, fontweight="bold", fontsize=10)
        figure.savefig(
            path, metadata={"Date": None, "Creator": None} if path.suffix == ".svg" else None
        )
