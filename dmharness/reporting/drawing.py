"""Figures as PNG and PDF files."""

import io
import warnings
from collections.abc import Mapping
from typing import Any

import matplotlib.style
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from dmharness.reporting import document as doc

# Okabe and Ito's palette, less the yellow that is lost on white. The lengths of the two lists
# share no factor, so 42 methods pass before a pair repeats.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9")
MARKERS = ("o", "s", "^", "D", "v", "P", "<")
REFERENCE_MARKERS = ("*", "h", "d", ">")
KINDS: dict[str, dict[str, Any]] = {
    "points": {"linestyle": "none", "markersize": 5.5, "alpha": 0.8, "markeredgewidth": 0},
    "faint": {"linestyle": "none", "markersize": 3.5, "alpha": 0.3, "markeredgewidth": 0},
    "line": {"linewidth": 1.2, "markersize": 4},
    "mean": {"linestyle": "none", "markersize": 8, "markeredgecolor": "black", "zorder": 4},
    "guide": {"linestyle": "--", "linewidth": 1, "marker": "", "color": "#666666", "zorder": 1},
}
STYLE = {
    "font.size": 9.5,
    "axes.titlesize": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#EAEAEA",
    "legend.frameon": False,
    "lines.markeredgewidth": 0.7,
    "savefig.dpi": 110,
    # Publishers reject the Type 3 fonts that are the default.
    "pdf.fonttype": 42,
}
LONGEST_LABEL = 40


def draw(figure: doc.Figure, stamps: Mapping[str, str]) -> dict[str, bytes]:
    """A file for each format in `stamps` (png, pdf), with the stamp in its metadata."""
    with matplotlib.style.context(["default", STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        canvas = _canvas(figure)
        files = {}
        for kind, stamp in stamps.items():
            undated = {"CreationDate": None} if kind == "pdf" else {}
            buffer = io.BytesIO()
            canvas.savefig(buffer, format=kind, metadata={"Keywords": stamp, **undated})
            canvas.set_layout_engine("none")
            files[kind] = buffer.getvalue()
        return files


def _canvas(figure: doc.Figure) -> Figure:
    rows, columns = len(figure.panels), len(figure.panels[0])
    names = max(len(panel.y_names) for row in figure.panels for panel in row)
    height = 0.8 + (0.28 * names if names else 2.6 * rows + 0.6 * (rows == 1))
    canvas = Figure(figsize=(8, height), layout="constrained")
    alike = all(len({panel.y_label for panel in row}) == 1 for row in figure.panels)
    grid = canvas.subplots(rows, columns, squeeze=False, sharey="row" if alike else False)
    legend: dict[str, Artist] = {}
    for row, row_axes in zip(figure.panels, grid, strict=True):
        for panel, axes in zip(row, row_axes, strict=True):
            for series in panel.series:
                legend.setdefault(series.label, _plot(axes, series))
            _decorate(axes, panel)
            if alike and axes is not row_axes[0]:
                axes.set_ylabel("")
    legend.pop("", None)
    if legend:
        # Labels are set afterwards, because `legend` drops those that start with an underscore.
        across = min(len(legend), max(1, 95 // (7 + max(map(len, map(_short, legend))))))
        box = canvas.legend(
            legend.values(), ["-"] * len(legend), loc="outside lower center", ncols=across
        )
        for text, label in zip(box.get_texts(), legend, strict=True):
            text.set_text(_short(label))
    return canvas


def _plot(axes: Axes, series: doc.Series) -> Artist:
    if series.style > 0:
        colour = COLOURS[(series.style - 1) % len(COLOURS)]
        marker = MARKERS[(series.style - 1) % len(MARKERS)]
    elif series.style < 0:
        colour, marker = "#999999", REFERENCE_MARKERS[(-series.style - 1) % len(REFERENCE_MARKERS)]
    else:
        colour, marker = "black", "X"
    if series.x_margin or series.y_margin:
        axes.errorbar(
            series.x, series.y, series.y_margin, series.x_margin, fmt="none", ecolor=colour
        )
    look = {"color": colour, "marker": marker, **KINDS[series.kind]}
    return axes.plot(series.x, series.y, **look)[0]


def _decorate(axes: Axes, panel: doc.Panel) -> None:
    title = "\n".join(map(_literal, panel.title.splitlines()))
    axes.set(xlabel=_literal(panel.x_label), ylabel=_literal(panel.y_label), title=title)
    if panel.x_log_beyond:
        axes.set_xscale("symlog", linthresh=panel.x_log_beyond, linscale=0.6)
        axes.autoscale_view()
    else:
        axes.locator_params(axis="x", nbins=6, steps=[1, 2, 5, 10])
    if panel.y_names:
        axes.set_yticks(range(len(panel.y_names)), [_short(name) for name in panel.y_names])
        axes.set_ylim(len(panel.y_names) - 0.5, -0.5)


def _short(label: str) -> str:
    return _literal(label if len(label) <= LONGEST_LABEL else label[: LONGEST_LABEL - 1] + "…")


def _literal(text: str) -> str:
    return doc.one_line(text).replace("$", r"\$")
