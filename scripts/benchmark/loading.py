"""Images per second from full-size JPEGs to augmented float batches, against torchvision's DataLoader.

    python -m scripts.benchmark.loading FOLDER_OF_JPEGS

Both sides resize to 256 x 256, crop 224 at random, jitter the colours by 0.2, flip both ways and normalise, in batches
of 32. Each runs in a process of its own, in turn, with the same allocator. The first epoch counts everything after the
imports: listing the files, starting workers, decoding, filling the cache and compiling.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from itertools import cycle, product
from pathlib import Path
from statistics import median
from typing import Any

import tyro

from jaxvision.cli.process import ALLOCATOR

BATCH = 32
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def copy_photographs(source: Path, folder: Path, count: int) -> None:
    """Fills ten class folders. A number after each file's end keeps the cache from taking two copies for one image."""
    photographs = [path.read_bytes() for path in sorted(source.rglob("*")) if path.suffix.lower() in (".jpg", ".jpeg")]
    if not photographs:
        sys.exit(f"{source} holds no JPEG files.")
    for number, data in zip(range(count), cycle(photographs)):
        (folder / str(number % 10)).mkdir(parents=True, exist_ok=True)
        (folder / str(number % 10) / f"{number}.jpg").write_bytes(data + str(number).encode())


def jax_epochs(folder: str, stream: bool) -> Callable[[], Iterator[int]]:
    import jax
    import numpy as np

    from jaxvision.data.augment import canvas, make_transform
    from jaxvision.data.batches import steps_per_epoch, stream_batches, take_batch
    from jaxvision.data.preprocess import Preprocess
    from jaxvision.data.settings import Augment
    from jaxvision.data.sources import open_dataset

    def epochs() -> Iterator[int]:
        preprocess = Preprocess(224, MEAN, STD, resize=(256, 256))
        augment = Augment("random", hflip=0.5, vflip=0.5, brightness=0.2, contrast=0.2, saturation=0.2, hue=0.2)
        train = open_dataset(folder, val_fraction=0).split("train")
        images, steps = train.images(canvas(augment, preprocess)), steps_per_epoch(len(train), BATCH)
        transform = make_transform(augment, preprocess, 10)
        resident = None if stream else jax.device_put((np.asarray(images), train.labels))

        @jax.jit
        def batch(data: Any, step: int) -> Any:
            data = data if stream else take_batch(data[0], data[1], 0, step, BATCH)
            return transform(jax.random.fold_in(jax.random.key(0), step), *data)

        streamed = stream_batches(images, train.labels, seed=0, batch_size=BATCH, stop=2 * steps)
        for step in range(2 * steps):
            jax.block_until_ready(batch(next(streamed) if stream else resident, step))
            if (step + 1) % steps == 0:
                yield steps * BATCH

    return epochs


def torch_epochs(folder: str, workers: int, decoder: str) -> Callable[[], Iterator[int]]:
    import torch
    from torchvision import datasets, io
    from torchvision.transforms import v2

    def epochs() -> Iterator[int]:
        transform = v2.Compose(
            [
                v2.Resize((256, 256)),
                v2.RandomCrop(224),
                v2.ColorJitter(0.2, 0.2, 0.2, 0.2),
                v2.RandomHorizontalFlip(),
                v2.RandomVerticalFlip(),
                v2.ToImage(),
                v2.ToDtype(torch.float32, scale=True),
                v2.Normalize(MEAN, STD),
            ]
        )
        read = {"loader": lambda path: io.decode_image(path, "RGB")} if decoder == "tensor" else {}
        data = datasets.ImageFolder(folder, transform, **read)
        options: dict[str, Any] = {"num_workers": workers, "persistent_workers": workers > 0}
        loader = torch.utils.data.DataLoader(data, BATCH, shuffle=True, drop_last=True, **options)
        while True:
            yield sum(len(images) for images, _ in loader)

    return epochs


def time_epochs(side: str, count: int, options: dict[str, Any]) -> list[float]:
    """Images per second in each of the first `count` epochs."""
    sides: dict[str, Any] = {"jax": jax_epochs, "torch": torch_epochs}
    epochs, rates = sides[side](**options)(), []
    for _ in range(count):
        start = time.perf_counter()
        rates.append(next(epochs) / (time.perf_counter() - start))
    return rates


def in_process(call: str, *arguments: Any) -> Any:
    """The result of `module:function`, called in a new process with empty caches."""
    module, function = call.split(":")
    code = f"import json, {module} as m; print(json.dumps(m.{function}(*{arguments!r})))"
    with tempfile.TemporaryDirectory() as cache:
        settings = {"GLIBC_TUNABLES": ALLOCATOR, "JAXVISION_CACHE": cache, "JAX_ENABLE_COMPILATION_CACHE": "0"}
        return json.loads(
            subprocess.check_output([sys.executable, "-W", "ignore", "-c", code], env=os.environ | settings)
        )


def main(
    photographs: Path, /, images: int = 1920, rounds: int = 3, workers: int | None = None, decoder: str | None = None
) -> None:
    """Compares the two loaders.

    Args:
        photographs: a folder of full-size JPEGs, which are repeated as needed.
        images: how many in an epoch.
        rounds: how often each side runs.
        workers: the DataLoader's; by default the fastest count.
        decoder: torchvision's, "pillow" or "tensor"; by default the faster.
    """

    def rates(side: str, count: int = 2, **options: Any) -> list[float]:
        return in_process("scripts.benchmark.loading:time_epochs", side, count, options)

    cores = os.cpu_count() or 1
    with tempfile.TemporaryDirectory() as scratch:
        counts = [workers] if workers is not None else sorted({0, max(1, cores // 2), cores, cores + 1, 2 * cores})
        choices: list[dict[str, Any]] = [
            {"workers": n, "decoder": d} for n, d in product(counts, [decoder] if decoder else ["pillow", "tensor"])
        ]
        if len(choices) > 1:
            copy_photographs(photographs, Path(scratch, "trial"), 6 * cores * BATCH)
            trials = [rates("torch", folder=f"{scratch}/trial", **choice)[1] for choice in choices]
            for choice, rate in zip(choices, trials, strict=True):
                print(f"DataLoader {choice}: {rate:.0f} images/s", flush=True)
            choices = [choices[trials.index(max(trials))]]
        copy_photographs(photographs, Path(folder := f"{scratch}/all"), images)
        sides: dict[str, tuple[str, dict[str, Any]]] = {
            "DataLoader": ("torch", choices[0]),
            "resident": ("jax", {"stream": False}),
            "streamed": ("jax", {"stream": True}),
        }
        results = [
            {name: rates(side, folder=folder, **more) for name, (side, more) in sides.items()} for _ in range(rounds)
        ]
    for name, epoch in product(sides, (0, 1)) if results else ():
        ratios = [result[name][epoch] / result["DataLoader"][epoch] for result in results]
        rate = median(result[name][epoch] for result in results)
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        print(f"{name}, epoch {epoch + 1}: {rate:.0f} images/s, {median(ratios):.2f}x ({spread})")


if __name__ == "__main__":
    tyro.cli(main)
