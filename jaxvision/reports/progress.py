"""A progress bar for terminals and notebooks, and plain lines for logs."""

import sys
import time
from importlib import import_module
from typing import Any, Self

from jaxvision.reports.notebook import escaped

BAR_WIDTH = 16
LOG_SECONDS = 30  # between lines, where there is no screen to redraw


class Progress:
    """One status line on standard error, which a terminal redraws. In a notebook it is a bar under the cell."""

    def __init__(self, total: int, unit: str = "step", *, quiet: bool = False) -> None:
        self.total, self.unit, self.quiet = total, unit, quiet
        self.in_notebook = type(sys.stderr).__module__.startswith(("ipykernel", "google.colab"))
        self.drawn, self.logged = 0, time.monotonic()
        self.bar: Any = None  # the notebook's handle

    def update(self, done: int, seconds_left: float, status: str) -> None:
        """Shows that `done` units are over."""
        minutes, seconds = divmod(round(seconds_left), 60)
        text = f"{done}/{self.total}  {status}  {minutes}:{seconds:02} left"
        if self.in_notebook:
            self._show(f'<progress value="{done}" max="{self.total}"></progress> {escaped(text)}')
        elif sys.stderr.isatty():
            filled = BAR_WIDTH * done // self.total
            self._draw(f"[{'#' * filled:.<{BAR_WIDTH}}] {text}")
        elif time.monotonic() - self.logged > LOG_SECONDS:
            self.say(f"{self.unit} {text}")

    def count(self, done: int, seconds: float) -> None:
        """`update` for work at a steady pace that has taken so many seconds. A short job shows nothing."""
        if seconds > 1:
            self.update(done, seconds * (self.total / done - 1), f"{done / seconds:,.0f} {self.unit}s/s")

    def say(self, line: str) -> None:
        """Writes a line that stays."""
        self.logged = time.monotonic()
        self._draw("")
        self._write(line + "\n")

    def _show(self, html: str) -> None:
        if self.bar:
            self.bar.update({"text/html": html}, raw=True)
        elif html and not self.quiet:
            self.bar = import_module("IPython.display").display({"text/html": html}, raw=True, display_id=True)

    def _draw(self, text: str) -> None:
        if text or self.drawn:
            self._write(f"\r{text:{self.drawn}}" + ("" if text else "\r"))
        self.drawn = len(text)

    def _write(self, text: str) -> None:
        if not self.quiet:
            try:
                print(text, end="", file=sys.stdout if self.in_notebook else sys.stderr, flush=True)
            except OSError:  # a closed pipe or a lost terminal is no reason to lose the run
                self.quiet = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._draw("")
        self._show("")
