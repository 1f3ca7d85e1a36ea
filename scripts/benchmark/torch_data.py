"""The two ways in which PyTorch's side of the job benchmark gets its batches."""

import csv
import gzip
import math
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

Split = tuple[np.ndarray, np.ndarray]  # pixels or file names, and labels


def splits(root: Path, sizes: dict[str, int]) -> dict[str, Split]:
    """MNIST's files or the CSV layout, as training, validation and test splits of these sizes."""
    if (root / "train.csv").exists():
        rows = {name: np.array(list(csv.reader((root / f"{name}.csv").open()))[1:]) for name in ("train", "val")}
        classes = np.unique(rows["train"][:, 1])
        train, test = ((f"{root}/{name}_images/" + r[:, 0], classes.searchsorted(r[:, 1])) for name, r in rows.items())
    else:

        def read(name: str, header: int) -> np.ndarray:
            return np.frombuffer(gzip.decompress((root / f"{name}-ubyte.gz").read_bytes()), np.uint8, offset=header)

        train, test = (
            (read(f"{name}-images-idx3", 16).reshape(-1, 28, 28), read(f"{name}-labels-idx1", 8).astype(int))
            for name in ("train", "t10k")
        )
    cut, val, tests = sizes["train"], sizes["val"], sizes["test"]
    parts = {"train": (train, slice(cut)), "val": (train, slice(cut, cut + val)), "test": (test, slice(tests))}
    return {name: (images[part], labels[part]) for name, ((images, labels), part) in parts.items()}


def mixer(augment: dict, classes: int) -> Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]:
    """torchvision's mixup or cutmix for each batch, if the run has them."""
    if not (augment["mixup"] or augment["cutmix"]):
        return lambda images, labels: (images, labels)
    from torchvision.transforms import v2

    kinds = ((v2.MixUp, augment["mixup"]), (v2.CutMix, augment["cutmix"]))
    return v2.RandomChoice([kind(alpha=alpha, num_classes=classes) for kind, alpha in kinds if alpha])


class Feed:
    """Calling it yields an epoch of batches. `finish` does what is left of their preparation, inside the step."""

    def __init__(self, split: Split, run: SimpleNamespace, preprocess: dict, train: bool, device: str) -> None:
        self.split, self.train, self.device = split, train, device
        self.augment, self.preprocess = SimpleNamespace(**run.augment), SimpleNamespace(**preprocess)
        self.batch = run.batch_size if train or preprocess["size"] > 32 else 500
        self.side = preprocess["crop"] or preprocess["size"]
        self.prepare()

    def __len__(self) -> int:
        return len(self.split[1]) // self.batch

    def open(self, source: Any) -> Image.Image:
        image = Image.open(source).convert("RGB") if isinstance(source, str) else Image.fromarray(source)
        return image if image.size == (self.side,) * 2 else image.resize((self.side,) * 2)

    def prepare(self) -> None:
        raise NotImplementedError

    def __call__(self) -> Iterator[tuple[Tensor, Tensor]]:
        raise NotImplementedError

    def finish(self, images: Tensor) -> Tensor:
        return images


class Resident(Feed):
    def prepare(self) -> None:
        images, labels = self.split
        if images.ndim == 1:
            with ThreadPoolExecutor() as pool:
                images = np.stack(list(pool.map(lambda path: np.asarray(self.open(path)), images)))
        images = images.reshape(*images.shape[:3], -1)
        self.images, self.labels = (torch.tensor(x, device=self.device) for x in (images, labels))
        self.mean, self.std = (
            torch.tensor(x, device=self.device)[:, None, None] for x in (self.preprocess.mean, self.preprocess.std)
        )

    def __call__(self) -> Iterator[tuple[Tensor, Tensor]]:
        order = (torch.randperm if self.train else torch.arange)(len(self.labels), device=self.device)
        for rows in order.split(self.batch)[: len(self) if self.train else None]:
            yield self.images[rows], self.labels[rows]

    def finish(self, images: Tensor) -> Tensor:
        x, size, pad = images.permute(0, 3, 1, 2) / 255, self.preprocess.size, self.preprocess.pad
        x = self.vary(x) if self.train else x
        if pad or self.side != size:
            x = F.pad(x, (pad,) * 4) if pad else F.interpolate(x, size, mode=self.preprocess.interpolation)
        return (x - self.mean) / self.std

    def vary(self, x: Tensor) -> Tensor:
        """One resampling for shift, turn and flip; then colour and erasing."""
        augment, draws = self.augment, torch.rand(10, len(x), device=self.device)
        signed = 2 * draws - 1
        angle, flip = signed[0] * math.radians(augment.rotate), torch.where(draws[1] < augment.hflip, -1, 1)
        dx, dy = (signed[2:4] * (augment.shift + 0.499)).round() * 2 / self.side
        theta = torch.stack([angle.cos() * flip, -angle.sin(), dx, angle.sin() * flip, angle.cos(), dy], 1)
        x = F.grid_sample(x, F.affine_grid(theta.view(-1, 2, 3), list(x.shape), False), align_corners=False)
        amounts = (augment.brightness, augment.contrast, augment.saturation)
        for amount, axes, draw in zip(amounts, (None, (1, 2, 3), (1,)), signed[4:7], strict=True):
            if amount:
                base = x.mean(axes, keepdim=True) if axes else torch.zeros_like(x)
                x = base.lerp(x, 1 + amount * draw.view(-1, 1, 1, 1)).clamp(0, 1)
        if augment.erase:
            near = (torch.linspace(0, 1, self.side, device=self.device) - draws[7:9, :, None]).abs() < 0.2
            inside = near[0, :, :, None] & near[1, :, None] & (draws[9] < augment.erase)[:, None, None]
            x = torch.where(inside[:, None], self.mean, x)
        return x


@dataclass
class Examples(torch.utils.data.Dataset):
    split: Split
    transform: Callable[[Any], Tensor]

    def __len__(self) -> int:
        return len(self.split[1])

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self.transform(self.split[0][index]), self.split[1][index]


class Loaded(Feed):
    def prepare(self) -> None:
        from torchvision import transforms as T

        augment, preprocess = self.augment, self.preprocess
        colours = (augment.brightness, augment.contrast, augment.saturation)
        resize = T.Resize(preprocess.size, T.InterpolationMode(preprocess.interpolation))
        steps = [
            self.train and T.RandomAffine(augment.rotate, (augment.shift / self.side,) * 2),
            self.train and augment.hflip and T.RandomHorizontalFlip(augment.hflip),
            self.train and any(colours) and T.ColorJitter(*colours),
            T.Pad(preprocess.pad) if preprocess.pad else resize,
            len(preprocess.mean) == 3 and self.split[0].ndim == 3 and T.Grayscale(3),
            T.ToTensor(),
            T.Normalize(preprocess.mean, preprocess.std),
            self.train and augment.erase and T.RandomErasing(augment.erase),
        ]
        transform = T.Compose([self.open, *filter(None, steps)])
        self.loader = torch.utils.data.DataLoader(
            Examples(self.split, transform),
            self.batch,
            shuffle=self.train,
            num_workers=min(8, os.cpu_count() or 1),
            drop_last=self.train,
            persistent_workers=True,
        )

    def __call__(self) -> Iterator[tuple[Tensor, Tensor]]:
        for images, labels in self.loader:
            yield images.to(self.device), labels.to(self.device)
