"""How time and peak memory grow with the number of images, when they are streamed from the cache.

python -m scripts.benchmark.loading_scale
"""

import io
import resource
import tempfile
import time
from pathlib import Path

import numpy as np
import tyro
from PIL import Image

from scripts.benchmark.loading import copy_photographs, in_process


def measure(folder: str, side: int) -> dict[str, float]:
    from jaxvision.data.batches import steps_per_epoch, stream_batches
    from jaxvision.data.choose import choose_preprocess
    from jaxvision.data.sources import open_dataset

    marks = [time.perf_counter()]
    for _ in range(2):
        data = open_dataset(folder)
        train = data.split("train")
        images = train.images(choose_preprocess(data, size=side, channels=3))
        marks.append(time.perf_counter())
    next(stream_batches(images, train.labels, seed=0, batch_size=128, stop=1))  # imports grain
    start = time.perf_counter()
    for _ in stream_batches(images, train.labels, seed=0, batch_size=128, stop=steps_per_epoch(len(train), 128)):
        pass
    return {
        "first open, s": marks[1] - marks[0],
        "next open, s": marks[2] - marks[1],
        "streamed epoch, s": time.perf_counter() - start,
        "cache, GB": images.nbytes / 1e9,
        "peak memory, GB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9,
    }


def main(counts: tuple[int, ...] = (10_000, 100_000), side: int = 96) -> None:
    """Opens a CSV file of made-up JPEGs, decodes them, takes their statistics and streams an epoch.

    Args:
        counts: how many images.
        side: their width and height.
    """
    noise = np.random.default_rng(0).integers(0, 256, (12, 12, 3), np.uint8)
    Image.fromarray(noise).resize((side, side)).save(jpeg := io.BytesIO(), "JPEG")
    for count in counts:
        with tempfile.TemporaryDirectory() as scratch:
            Path(scratch, "original.jpg").write_bytes(jpeg.getvalue())
            copy_photographs(Path(scratch), folder := Path(scratch, "data"), count)
            (folder / "labels.csv").write_text("".join(f"{n % 10}/{n}.jpg,{n % 10}\n" for n in range(count)))
            figures = in_process("scripts.benchmark.loading_scale:measure", str(folder), side)
        print(f"{count:,} images: " + "; ".join(f"{name} {value:.2f}" for name, value in figures.items()), flush=True)


if __name__ == "__main__":
    tyro.cli(main)
