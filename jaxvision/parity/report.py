"""What a comparison found, the bounds that judge it, and its table."""

from dataclasses import dataclass, field

from jaxvision.reports.notebook import html_table
from jaxvision.reports.table import shape_text, table
from jaxvision.reports.text import printable


@dataclass(frozen=True)
class Bounds:
    """The largest relative errors that pass."""

    float32: float = 1e-4
    float64: float = 1e-9  # outputs, loss and gradients
    trajectory: float = 1e-7


@dataclass
class Stage:
    """One row of the table. Pairs are (PyTorch, Flax), and an error that was not measured is None."""

    name: str
    torch_name: str
    shapes: tuple[tuple[int, ...], tuple[int, ...]]  # both in Flax's layout
    parameters: tuple[int, int]
    float32: float
    float64: float | None = None
    gradient: float | None = None
    hint: str = ""


@dataclass
class Trajectory:
    """Both sides after the same optimiser steps, in float64."""

    optimizer: str
    losses: list[float]  # the loss's relative error at each step
    stages: dict[str, float]  # at the end: weights and running statistics, or outputs where layouts are unknown

    @property
    def error(self) -> float:
        return max([*self.losses, *self.stages.values()])


@dataclass
class Report:
    """The result of `compare`. Print it for the table."""

    stages: list[Stage]
    variation: float  # how far the outputs differ between inputs, relative to their size
    bounds: Bounds = field(default_factory=Bounds)
    trajectory: Trajectory | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        """Nothing is out of bounds, and the outputs depend on the input, so that agreement means something."""
        return self.first_mismatch is None and self.variation > 1e-6

    @property
    def first_mismatch(self) -> str | None:
        """The Flax name of the stage where the two part, or None."""
        return self._finding()[0]

    @property
    def verdict(self) -> str:
        name, how = self._finding()
        if name is not None:
            return f"First mismatch: {name}, {how}"
        if not self.ok:
            return "Inconclusive: the outputs ignore the input, as with an all-zero head. Use other weights or images."
        return "The two agree."

    def worst(self, column: str) -> float:
        """The largest error in the column "float32", "float64" or "gradient"."""
        return max(error for stage in self.stages if (error := getattr(stage, column)) is not None)

    def _finding(self) -> tuple[str | None, str]:
        bounds = self.bounds
        for stage in self.stages:
            if stage.shapes[0] != stage.shapes[1]:
                return stage.name, f"whose shape is {_both(stage.shapes)} (PyTorch / Flax)."
            for error, bound in (stage.float32, bounds.float32), (stage.float64, bounds.float64):
                if error is not None and error > bound:
                    return stage.name, f"whose output is off by {error:.1e} (bound {bound:.0e}). {stage.hint}".strip()
        for stage in reversed(self.stages):  # gradients flow from the output back
            if stage.gradient is not None and stage.gradient > bounds.float64:
                return stage.name, f"whose gradient is off by {stage.gradient:.1e} (bound {bounds.float64:.0e})."
        if self.trajectory and self.trajectory.error > bounds.trajectory:
            parted = [name for name, error in self.trajectory.stages.items() if error > bounds.trajectory]
            return [*parted, self.stages[-1].name][0], "which agrees at first but drifts apart in training."
        return None, ""

    def _table(self) -> tuple[list[list[str]], int]:
        """Its rows, and how many columns are text."""
        bounds, renamed = self.bounds, any(stage.name != stage.torch_name for stage in self.stages)
        rows = [["stage", "PyTorch", "shape", "parameters", "float32 ", "float64 ", "gradient "]]
        for stage in self.stages:
            errors = (stage.float32, bounds.float32), (stage.float64, bounds.float64), (stage.gradient, bounds.float64)
            names = stage.name, stage.torch_name
            rows.append([*names, _both(stage.shapes), _both(stage.parameters), *(_mark(*pair) for pair in errors)])
        rows.append(["bound", "", "", "", *(f"{bound:.0e} " for bound in (bounds.float32, *[bounds.float64] * 2))])
        return (rows, 3) if renamed else ([[row[0], *row[2:]] for row in rows], 2)

    def _findings(self) -> list[str]:
        bounds, lines = self.bounds, []
        if path := self.trajectory:
            steps = f"{len(path.losses)} steps" if len(path.losses) > 1 else "One step"
            lines.append(
                f"{steps} of {path.optimizer}: losses within {max(path.losses):.1e}, "
                f"stages within {max(path.stages.values()):.1e} (bound {bounds.trajectory:.0e})."
            )
        return [*lines, *self.notes, printable(self.verdict)]

    def __str__(self) -> str:
        return "\n".join([table(*self._table()), "", *self._findings()])

    __repr__ = __str__

    def _repr_html_(self) -> str:
        rows, left = self._table()
        return html_table(rows, left=left, notes=self._findings(), most=40)


def _both(pair: tuple[int, int] | tuple[tuple[int, ...], tuple[int, ...]]) -> str:
    texts = (f"{value:,}" if isinstance(value, int) else shape_text(value) for value in pair)
    return " / ".join(dict.fromkeys(texts))


def _mark(error: float | None, bound: float) -> str:
    return "- " if error is None else f"{error:.1e}{'!' if error > bound else ' '}"
