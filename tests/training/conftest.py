import json

import flax.linen as nn
import jax
import numpy as np
import pytest
from jax.experimental.compilation_cache import compilation_cache

import jaxvision as jv


class Linear(nn.Module):
    """A user's own module, and the quickest thing to compile."""

    classes: int = 3

    @nn.compact
    def __call__(self, images, train=False):
        x = nn.Dropout(0.1, deterministic=not train)(images.reshape(len(images), -1))
        return nn.Dense(self.classes)(x)


@pytest.fixture(scope="module", autouse=True)
def shared_compilations(tmp_path_factory):
    """Many of these runs compile the same programs."""
    wanted = {
        "jax_compilation_cache_dir": jax.config.jax_compilation_cache_dir
        or str(tmp_path_factory.getbasetemp() / "xla"),
        "jax_persistent_cache_min_compile_time_secs": 0,
    }
    before = {name: getattr(jax.config, name) for name in wanted}

    def apply(settings):
        for name, value in settings.items():
            jax.config.update(name, value)
        compilation_cache.reset_cache()

    apply(wanted)
    yield
    apply(before)


@pytest.fixture(scope="session")
def blobs():
    """Makes noisy images whose brightest band gives the class."""

    def make(count, side=6, channels=1, classes=3, seed=0):
        labels = np.arange(count) % classes
        band = np.arange(side) * classes // side == labels[:, None]
        noise = np.random.default_rng(seed).integers(0, 200, (count, side, side, channels))
        return (noise + 55 * band[:, :, None, None]).astype(np.uint8), labels

    return make


@pytest.fixture(scope="session")
def linear():
    return Linear


@pytest.fixture
def fit(tmp_path, blobs):
    """Trains `Linear` on 64 + 21 + 19 images, four steps an epoch, unless told otherwise."""
    small = {"train": blobs(64), "val": blobs(21, seed=1), "test": blobs(19, seed=2)}

    def run(out="run", module=None, images=small, **settings):
        settings = {"epochs": 3, "batch_size": 16, "learning_rate": 0.02, "plots": False, **settings}
        named = "model" in settings or "weights" in settings
        return jv.train(jv.TrainConfig(out=tmp_path / out, **settings), module or (None if named else Linear()), images)

    run.data = small
    return run


@pytest.fixture(scope="session")
def outcome():
    """Reads what must not depend on interruptions: the weights, and the log without its timings."""

    def read(folder):
        rows = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
        steady = [{name: value for name, value in row.items() if "second" not in name} for row in rows]
        return (folder / "model.safetensors").read_bytes(), steady

    return read


@pytest.fixture(scope="session")
def contents():
    """Reads every file under a folder, with the time of its last change."""
    return lambda folder: {p: (p.read_bytes(), p.stat().st_mtime_ns) for p in folder.rglob("*") if p.is_file()}
