"""Draws the README's chart from the results of `benchmarks.engines`."""

import matplotlib
from matplotlib.figure import Figure

OURS, THEIRS = "#0b6e99", "#b4bcc4"
BAR = 0.42


def draw(results, path):
    """`results` are by tokenizer, and then by corpus."""
    corpora = list(next(iter(results.values())))
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "raytok", "font.size": 8}):
        figure = Figure((9, 0.9 + 0.36 * len(results)), layout="constrained")
        panels = figure.subplots(1, len(corpora), sharex=True, sharey=True)
        for panel, corpus in zip(panels, corpora, strict=True):
            _draw_panel(panel, [by_corpus[corpus] for by_corpus in results.values()])
            panel.set_title(corpus, loc="left", fontsize=9)
        panels[0].set_yticks(range(len(results)), list(results))
        panels[0].invert_yaxis()
        title = "MB/s on one core, first-seen text: raytok (blue) and the best other library (grey)"
        figure.suptitle(title, fontweight="bold", fontsize=10)
        undated = {"Date": None, "Creator": None} if path.suffix == ".svg" else None
        figure.savefig(path, metadata=undated)


def _draw_panel(panel, rows):
    for place, row in enumerate(rows):
        ours, theirs = row["MB/s"]["raytok cpu"], row["MB/s"][row["best peer"]]
        bars = panel.barh(
            [place - BAR / 2, place + BAR / 2], [ours, theirs], BAR, color=[OURS, THEIRS]
        )
        labels = f"{ours:.0f} ({ours / theirs:.1f}×)", f"{theirs:.0f} {row['best peer']}"
        panel.bar_label(bars, labels, padding=3)
    panel.set(xticks=[], xmargin=0.3, ymargin=0.01, frame_on=False)
    panel.tick_params(length=0)
