"""PyTorch's side of the job benchmark: repeats a jaxvision run from its train.json, and prints the test accuracy.

    python -m scripts.benchmark.torch_job RUN/train.json tuned|compiled|loader

"tuned" keeps the data in one tensor on the device and augments whole batches. "loader" is the usual `DataLoader` with
torchvision's transforms. "compiled" is "tuned" under `torch.compile`. All use channels-last, a fused optimiser and the
run's precision. On a GPU, all but "loader" replay their step as a CUDA graph. None saves checkpoints or draws plots.
"""

import json
import multiprocessing
import os
import sys
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import torch_ref
from scripts.benchmark import torch_data
from scripts.benchmark.torch_side import graphed

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def build(run: SimpleNamespace, saved: dict) -> nn.Module:
    module = torch_ref.create_model(saved["model"], **saved["options"]) if not run.weights else pretrained(run, saved)
    if run.freeze != "none":  # only the VGG recipe freezes, and its stages are named conv<group>_<index>
        group, index = map(int, run.freeze.removeprefix("conv").split("_"))
        convolutions = [layer for layer in module.modules() if isinstance(layer, nn.Conv2d)]
        for layer in convolutions[: sum(saved["options"]["depths"][: group - 1]) + index]:
            layer.requires_grad_(False)
    return module.to(DEVICE, memory_format=torch.channels_last)  # type: ignore[call-overload]


def pretrained(run: SimpleNamespace, saved: dict) -> nn.Module:
    import timm

    module = timm.create_model(f"hf-hub:{run.weights}", pretrained=True, num_classes=saved["options"]["num_classes"])
    if saved["model"].startswith("vit"):
        return module
    # timm runs VGG's dense layers as convolutions, which is slower.
    with torch.device("meta"):
        plain = torch_ref.create_model(saved["model"], **saved["options"])
    pairs = zip(plain.state_dict().items(), module.state_dict().values(), strict=True)
    plain.load_state_dict({key: value.reshape(empty.shape) for (key, empty), value in pairs}, assign=True)
    return plain


def optimizers(run: SimpleNamespace, module: nn.Module) -> list[torch.optim.Optimizer]:
    weights = [p for p in module.parameters() if p.requires_grad]
    body, head = weights[:-2], weights[-2:]
    matrices = [p for p in body if p.ndim == 2 and run.optimizer == "muon"]
    rest = [p for p in body if not any(p is matrix for matrix in matrices)]
    groups = [
        {
            "params": [p for p in part if (p.ndim in (2, 4)) == kernels],
            "lr": torch.tensor(run.learning_rate * rate, device=DEVICE),  # a tensor, so a CUDA graph sees it change
            "weight_decay": run.weight_decay * kernels,
        }
        for part, rates in ((rest, (1, run.vector_rate)), (head, (run.head_rate,) * 2))
        for kernels, rate in zip((True, False), rates, strict=True)
    ]
    adam = torch.optim.AdamW(groups, betas=(run.momentum, run.beta2), fused=True, capturable=DEVICE == "cuda")
    if not matrices:
        return [adam]
    return [adam, torch.optim.Muon(matrices, run.learning_rate, run.weight_decay, adjust_lr_fn="match_rms_adamw")]


def main(plan: dict, style: str) -> float:
    run, saved = SimpleNamespace(**plan["config"]), plan["classifier"]
    torch.manual_seed(run.seed)
    torch.backends.cudnn.benchmark = True
    feed = torch_data.Loaded if style == "loader" else torch_data.Resident
    batches: dict[str, torch_data.Feed] = {
        name: feed(split, run, plan["transport"], name == "train", DEVICE)
        for name, split in torch_data.splits(Path(run.data), plan["splits"]).items()
    }
    train, module = batches["train"], build(run, saved)
    steps, chain = run.epochs * len(train), optimizers(run, module)
    peaks = [[float(group["lr"]) for group in optimizer.param_groups] for optimizer in chain]
    schedules = [
        torch.optim.lr_scheduler.OneCycleLR(optimizer, peak, steps + 1, pct_start=run.warmup, cycle_momentum=False)
        for optimizer, peak in zip(chain, peaks, strict=True)
    ]

    mix = torch_data.mixer(run.augment, saved["options"]["num_classes"])

    def logits(images: Tensor) -> Tensor:
        images = images.contiguous(memory_format=torch.channels_last)
        with torch.autocast(DEVICE, torch.bfloat16, enabled=run.dtype == "bfloat16", cache_enabled=False):
            return module(images).float()

    training_logits = torch.compile(logits, dynamic=False) if style == "compiled" else logits

    def step(images: Tensor, labels: Tensor) -> None:
        module.zero_grad()
        images, labels = mix(train.finish(images), labels)
        F.cross_entropy(training_logits(images), labels, label_smoothing=run.label_smoothing).backward()
        if run.clip:
            nn.utils.clip_grad_norm_(module.parameters(), run.clip, foreach=True)
        for optimizer in chain:
            optimizer.step()

    @torch.no_grad()
    def accuracy(feed: torch_data.Feed) -> float:
        module.eval()
        hits = [logits(feed.finish(images)).argmax(1) == labels for images, labels in feed()]
        return torch.cat(hits).float().mean().item()

    replays = DEVICE == "cuda" and style != "loader" and len(chain) == 1
    advance = graphed_step(step, *next(train())) if replays else step
    for _ in range(run.epochs):
        module.train()
        for batch in train():
            advance(*batch)
            for schedule in schedules:
                schedule.step()
        print(f"validation accuracy {accuracy(batches['val']):.2%}", file=sys.stderr)
    return accuracy(batches["test"])


def graphed_step(step: Callable[[Tensor, Tensor], None], *inputs: Tensor) -> Callable[[Tensor, Tensor], None]:
    replay = graphed(lambda: step(*inputs))

    def run(images: Tensor, labels: Tensor) -> None:
        for buffer, value in zip(inputs, (images, labels), strict=True):
            buffer.copy_(value)
        replay()

    return run


if __name__ == "__main__":
    print(main(json.loads(Path(sys.argv[1]).read_text()), sys.argv[2]), flush=True)
    for worker in multiprocessing.active_children():  # a `DataLoader`'s, which would outlive this process
        worker.kill()
    os._exit(0)  # skips the interpreter's slow teardown
