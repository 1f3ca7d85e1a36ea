"""PyTorch's side of the race to an accuracy: a linear head on frozen features. It prints the test accuracy.

    python -m scripts.benchmark.torch_probe PHOTOS

It decodes in threads, runs the backbone channels-last in the fastest precision, and saves and draws nothing.
"""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image

WEIGHTS, SIZE = "hf-hub:timm/convnext_tiny.fb_in22k_ft_in1k", 160
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def decode(path: Path) -> np.ndarray:
    return np.asarray(Image.open(path).convert("RGB").resize((SIZE, SIZE), Image.Resampling.BICUBIC))


@torch.no_grad()
def main(folder: Path) -> float:
    module = timm.create_model(WEIGHTS, pretrained=True, num_classes=0).eval()
    module = module.to(DEVICE, memory_format=torch.channels_last)
    mean, std = (255 * torch.tensor(module.pretrained_cfg[key], device=DEVICE) for key in ("mean", "std"))
    classes = sorted(path.name for path in (folder / "train").iterdir())
    has_bfloat16 = DEVICE == "cuda" or torch.cpu._is_avx512_bf16_supported()

    def read(split: str) -> tuple[torch.Tensor, torch.Tensor]:
        paths = sorted(folder.glob(f"{split}/*/*"))
        with ThreadPoolExecutor(os.cpu_count()) as pool, torch.autocast(DEVICE, torch.bfloat16, enabled=has_bfloat16):
            images = torch.from_numpy(np.stack(list(pool.map(decode, paths)))).to(DEVICE)
            features = [module(((batch - mean) / std).permute(0, 3, 1, 2)) for batch in images.split(16)]
        return torch.cat(features).float().cpu(), torch.tensor([classes.index(path.parent.name) for path in paths])

    (x, labels), (test, truth) = read("train"), read("test")
    x, test = ((part - x.mean(0)) / x.std(0) for part in (x, test))
    head = torch.nn.Linear(x.shape[1], len(classes))
    optimizer = torch.optim.LBFGS(head.parameters(), max_iter=50, line_search_fn="strong_wolfe")

    def loss() -> float:
        optimizer.zero_grad()
        value = torch.nn.functional.cross_entropy(head(x), labels) + 0.02 * head.weight.square().sum()
        value.backward()
        return value.item()

    optimizer.step(loss)
    return (head(test).argmax(1) == truth).float().mean().item()


if __name__ == "__main__":
    print(main(Path(sys.argv[1])), flush=True)
    os._exit(0)  # skips the interpreter's slow teardown
