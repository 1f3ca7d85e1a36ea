"""PyTorch's side of the step benchmark, written to win."""

import tempfile
from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch

import torch_ref
from scripts.benchmark.worker import Case, Side


def prepare(case: Case, mode: str) -> Side:
    """`mode` is "eager", "channels-last", "compile" or "onnxruntime".

    All fuse the optimiser, and on a GPU replay a CUDA graph.
    """
    gpu, train = case.device == "gpu", case.work == "train"
    device, dtype = "cuda" if gpu else "cpu", getattr(torch, case.dtype)
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = False  # float32 means float32 on both sides

    with torch.device(device):
        module, images = build(case)
        labels = torch.randint(10, (case.batch,))
    if mode == "onnxruntime":
        return _in_onnxruntime(module, images)
    if mode != "eager":
        module, images = module.to(memory_format=torch.channels_last), images.to(memory_format=torch.channels_last)

    def loss(images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        with torch.autocast(device, torch.bfloat16, enabled=dtype == torch.bfloat16, cache_enabled=False):
            return torch.nn.functional.cross_entropy(module(images), labels)

    forward: Callable[..., torch.Tensor] = loss if train else module
    if mode == "compile":
        import_module("torch._inductor.config").freezing = not train  # type: ignore[attr-defined]
        # Freezing folds BatchNorm and prepacks the weights.
        forward = torch.compile(forward, fullgraph=True, dynamic=False)
    optimizer = torch.optim.Adam(module.parameters(), 1e-5, fused=True, capturable=gpu)

    def step() -> None:
        optimizer.zero_grad()
        forward(images, labels).backward()
        optimizer.step()

    run = step if train else torch.no_grad()(lambda: forward(images))
    if not gpu:
        return Side(run, lambda _: None, int)
    return Side(graphed(run), lambda _: torch.cuda.synchronize(), torch.cuda.max_memory_allocated)


def build(case: Case) -> tuple[Any, torch.Tensor]:
    """The module, and a batch for it."""
    if case.model in torch_ref.MODELS:
        module = torch_ref.create_model(case.model, **case.options)
        channels, size = module.options["in_channels"], module.options["image_size"]
    else:
        module = import_module("torchvision").models.get_model(case.model, num_classes=10)
        channels, size = 3, case.image_size or 224
    return module.train(case.work == "train"), torch.randn(case.batch, channels, size, size)


def _in_onnxruntime(module: torch.nn.Module, images: torch.Tensor) -> Side:
    """PyTorch's own export, with all of ONNX Runtime's optimisations."""
    with tempfile.TemporaryDirectory() as folder:
        torch.onnx.export(torch.nn.Sequential(module).eval(), (images,), path := f"{folder}/model.onnx", verbose=False)
        session = import_module("onnxruntime").InferenceSession(path, providers=["CPUExecutionProvider"])
    inputs = {session.get_inputs()[0].name: images.numpy()}
    return Side(lambda: session.run(None, inputs), lambda _: None, int)


def save_port(case: Case, folder: str) -> None:
    """Ports the module for the other side."""
    module, images = build(case)
    import_module("jaxvision").from_torch(module, example=images[:1], model="ported").save(folder)


def graphed(run: Callable[[], Any]) -> Callable[[], None]:
    """All of `run`, optimiser included, as one CUDA graph."""
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        for _ in range(3):
            run()
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()  # cuDNN's trials are not part of a step
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run()
    graph.source = run  # type: ignore[attr-defined]  # keeps alive the tensors that the graph reads
    return graph.replay


def facts(case: Case) -> dict[str, Any]:
    return {"version": f"torch {torch.__version__}"}
