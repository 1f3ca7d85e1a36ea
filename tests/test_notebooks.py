"""Runs each notebook in a real kernel, at a small size and among stand-ins for its downloads."""

import shutil
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))
QUICK = 'epochs=1, optimizer="sgd", limit=()'
# For each notebook, the changes to its config, made in a cell after the one that is tagged "parameters".
SMALLER = {
    "1": QUICK,
    "2": f'{QUICK}, image_size=67, options={{"channels": (4,) * 5, "hidden": 16, "fast": False}}',
    "3": f'{QUICK}, image_size=32, options={{"fast": False}}',
    "4": 'epochs=2, limit=(), options={"depth": 1, "width": 16}',
    "6": QUICK,
}


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_is_valid_and_holds_no_output(path):
    notebook = nbformat.read(path, 4)
    nbformat.validate(notebook)
    assert not any(cell.get("outputs") for cell in notebook.cells)


@pytest.mark.slow
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_runs(path, desk, stand_in, monkeypatch):
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    shutil.rmtree("animals")  # the notebook makes its own
    for ours, theirs in ("sound", "cat"), ("scratched", "dog"):
        shutil.copytree(f"stl10/{ours}", f"cifar10/{theirs}")
    stand_in("timm/vgg16.tv_in1k", "vgg16", channels=(4,) * 5, hidden=16)
    stand_in("timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k", "vit_ti16", depth=2, width=12, patch_size=8)

    notebook = nbformat.read(path, 4)
    if changes := SMALLER.get(path.name[0]):
        after = next(n for n, cell in enumerate(notebook.cells, 1) if "parameters" in cell.metadata.get("tags", ()))
        smaller = f"import dataclasses; config = dataclasses.replace(config, {changes})"
        notebook.cells.insert(after, nbformat.v4.new_code_cell(smaller))
    NotebookClient(notebook, timeout=300, extra_arguments=["--HistoryManager.enabled=False"]).execute()

    shown = [output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", ())]
    assert any("image/png" in data for data in shown) and any("<table>" in data.get("text/html", "") for data in shown)
    assert "The two agree." in str(shown) or "differ by at most" in str(notebook)
