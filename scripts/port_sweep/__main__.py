"""Ports many models, each in a process of its own. A sweep that is stopped goes on from where it was."""

import json
import multiprocessing
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, ThreadPoolExecutor, as_completed
from dataclasses import asdict
from pathlib import Path
from typing import Any

import tyro

from scripts.markdown import header, line
from scripts.port_sweep.catalogue import Entry, entries
from scripts.port_sweep.measure import measure

LOGITS, TRAINING = 1e-4, 1e-9


def main(
    only: tuple[str, ...] = (), again: bool = False, workers: int = 1, out: Path = Path("runs/port_sweep.jsonl")
) -> None:
    """Prints each result as it arrives, and then a table of all that OUT holds.

    Args:
        only: libraries, families or names. By default, all.
        again: repeat the models that were refused or missed a bound.
        workers: how many models to port at once.
        out: a line of JSON for each model.
    """
    out.parent.mkdir(parents=True, exist_ok=True)
    out.touch()
    rows = {(row["library"], row["name"]): row for row in map(json.loads, out.read_text().splitlines())}
    done = {key for key, row in rows.items() if not (again and _miss(row))}
    chosen = [x for x in entries() if not only or {x.library, x.family, x.name} & set(only)]
    multiprocessing.set_forkserver_preload(["scripts.port_sweep.measure"])
    with ThreadPoolExecutor(workers) as pool:
        for future in as_completed(pool.submit(_apart, x) for x in chosen if (x.library, x.name) not in done):
            row = future.result()
            rows[row["library"], row["name"]] = row
            with out.open("a") as file:
                print(json.dumps(row), file=file)
            print(row["name"], f"{row.get('seconds', 0):.0f} s", _miss(row) or "ok", flush=True)
    report(list(rows.values()))


def _apart(entry: Entry) -> dict[str, Any]:
    try:
        with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as process:
            return process.submit(measure, entry).result()
    except BrokenExecutor:
        return asdict(entry) | {"refused": "Its process died, probably for want of memory. Try --again --workers 1."}


def _miss(row: dict[str, Any]) -> str:
    if reason := row.get("refused") or row.get("untrainable"):
        return reason
    if "random" not in row:
        return "Its output with random weights is not finite."
    return f"In training, off by {row['training']:.1e}." if row.get("training", 0) > TRAINING else ""


def report(rows: list[dict[str, Any]]) -> None:
    print("\n" + header(["Library", "Models", "Logits within 1e-4", "Worst", "Training within 1e-9", "Worst"]))
    for library in dict.fromkeys(row["library"] for row in rows):
        own = [row for row in rows if row["library"] == library]
        logits = [max(row["own"], row["random"]) for row in own if row.get("random", 1) <= LOGITS]
        trained = [row["training"] for row in own if row.get("training", 1) <= TRAINING]
        cells = [len(own), len(logits), f"{max(logits, default=0):.1e}"]
        cells += [f"{len(trained)} of {sum(row['small'] for row in own)}", f"{max(trained, default=0):.1e}"]
        print(line([library, *map(str, cells)]))
    print(*(f"\n- {row['library']} {row['name']}: {_miss(row)}" for row in rows if _miss(row)), sep="")


if __name__ == "__main__":
    tyro.cli(main)
