"""Plots the time of a forward pass against its rows, with matplotlib."""

from pathlib import Path

from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure

from draftline.bench.steps import Steps


def check_destination(path: Path) -> None:
    """Finds, before minutes of measuring, what would keep the plot from being saved."""
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no folder {path.parent}")
    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise ValueError(f"cannot tell the format of {path}; end its name in .svg, .png or .pdf")


def plot_steps(steps: Steps, title: str, path: Path) -> None:
    figure = Figure(figsize=(6.4, 4), dpi=150, layout="constrained")
    axes = figure.subplots()
    by_rows = sorted(steps.by_rows, key=lambda step: step.rows)
    rows = [step.rows for step in by_rows]
    if theirs := [step.peer_ms for step in by_rows if step.peer_ms is not None]:
        axes.plot(rows, theirs, "s-", color="tab:orange", label="llama.cpp")
    delivered, kept = [step.delivered_ms for step in by_rows], [step.ms for step in by_rows]
    axes.plot(rows, delivered, "o-", color="tab:blue", label="draftline")
    axes.plot(rows, kept, ":", color="tab:blue", label="draftline, logits left on the device")
    axes.plot(rows, [step.floor_ms for step in by_rows], "_--", color="gray", label="memory floor")
    axes.set_xscale("log", base=2)
    axes.set_xticks(rows, [str(count) for count in rows])
    axes.minorticks_off()
    axes.set_ylim(bottom=0)
    axes.set_xlabel(f"rows in a step, after {steps.context} tokens")
    axes.set_ylabel("milliseconds")
    axes.set_title(title, fontsize="medium")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path)
