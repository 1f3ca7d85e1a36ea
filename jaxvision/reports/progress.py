"""A progress bar for terminals and notebooks, and plain lines for logs."""

import sys
import time
from typing import Self

BAR_WIDTH = 16
LOG_SECONDS = 30  # between lines, where there is no screen to redraw


class Progress:
    """One status line on standard error, redrawn after a carriage return: notebooks do that without any widget."""

    def __init__(self, total: int, unit: str = "step", *, quiet: bool = False) -> None:
        self.total, self.unit, self.quiet = total, unit, quiet
        self.live = sys.stderr.isatty() or type(sys.stderr).__module__.startswith(("ipykernel", "google.colab"))
        self.drawn, self.logged = 0, time.monotonic()

    def update(self, done: int, seconds_left: float, status: str) -> None:
        """Shows that `done` units are over."""
        minutes, seconds = divmod(round(seconds_left), 60)
        text = f"{done}/{self.total}  {status}  {minutes}:{seconds:02} left"
        if self.live:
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
        self.clear()
        self._write(line + "\n")

    def clear(self) -> None:
        self._draw("")

    def _draw(self, text: str) -> None:
        if text or self.drawn:
            self._write(f"\r{text:{self.drawn}}" + ("" if text else "\r"))
        self.drawn = len(text)

    def _write(self, text: str) -> None:
        if not self.quiet:
            try:
                print(text, end="", file=sys.stderr, flush=True)
            except OSError:  # a closed pipe or a lost terminal is no reason to lose the run
                self.quiet = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.clear()
