"""Loss, accuracy and learning rate over a run."""

from collections.abc import Mapping, Sequence

from jaxvision.reports.figure import Target, figure

Rows = Sequence[Mapping[str, float]]


def save_curves(path: Target, steps: Rows, epochs: Rows, best_epoch: int) -> None:
    """Training values from `steps` as lines, and validation values from `epochs` as dots. Each row has a "step"."""
    steps = steps or epochs
    with figure(path, 11, 3.4) as drawing:
        drawing.set_layout_engine("none")  # measuring every label would double the time
        panels = drawing.subplots(1, 3, gridspec_kw={"left": 0.05, "right": 0.99, "bottom": 0.14, "wspace": 0.22})
        for axes, name in zip(panels, ("loss", "accuracy", "learning_rate"), strict=True):
            lone = "." if len(steps) == 1 else None
            axes.plot([row["step"] for row in steps], [row[name] for row in steps], marker=lone, label="training")
            if f"val_{name}" in epochs[0]:
                values = [row[f"val_{name}"] for row in epochs]
                axes.plot([row["step"] for row in epochs], values, ".-", label="validation")
            axes.axvline(epochs[best_epoch - 1]["step"], color="grey", linestyle=":", label=f"kept: epoch {best_epoch}")
            axes.set_title(name.replace("_", " ").capitalize(), y=1)
            axes.set_xlabel("step")
            axes.locator_params(nbins=5)
            axes.grid(alpha=0.25)
        panels[1].legend(loc="lower right")
