"""torchvision checks the reference: the same keys, the same function and the same gradients."""

from functools import partial

import pytest
import torch
import torchvision.models as tv

import torch_ref
from jaxvision.convert.closeness import relative_error
from jaxvision.models import MODELS, create_model
from jaxvision.parity.comparison import to_channels_first
from jaxvision.parity.twins import random_images, random_twin
from parity_tests.members import FLAGSHIPS

RENAMED = {"alexnet_tv": "alexnet", "vit_b16": "vit_b_16", "vit_b32": "vit_b_32", "vit_l16": "vit_l_16"}
SHARED = {name: RENAMED.get(name, name) for name in MODELS if name != "alexnet"}
SHARED = {name: theirs for name, theirs in SHARED.items() if theirs in tv.list_models()}


def loaded(build, module):
    with torch.device("meta"):
        oracle = build()
    oracle.load_state_dict({key: x.clone() for key, x in module.state_dict().items()}, strict=True, assign=True)
    return oracle.eval()


@pytest.mark.parametrize("name", SHARED)
def test_same_tensors_in_the_same_order(name):
    with torch.device("meta"):
        module, oracle = torch_ref.create_model(name), tv.get_model(SHARED[name])
    ours, theirs = ([(key, x.shape) for key, x in m.state_dict().items()] for m in (module, oracle))
    assert ours == theirs


@pytest.mark.parametrize("name", [name for name in (*FLAGSHIPS, "mobilenet_v3_small") if name in SHARED])
def test_full_size_logits(name, measured):
    module, _ = random_twin(MODELS[name])
    oracle, images = loaded(partial(tv.get_model, SHARED[name]), module), to_channels_first(random_images(MODELS[name]))
    with torch.no_grad():
        logits, expected = module(images), oracle(images)
    assert relative_error(expected[0], expected[1]) > 0.01
    assert measured("torch_ref against torchvision, float32 logits", relative_error(logits, expected)) < 1e-5


def small_vgg():
    layers = [4, "M", 8, "M", 8, 8, "M", 8, 8, "M", 8, 8, "M"]
    oracle = tv.VGG(tv.vgg.make_layers(layers, batch_norm=True), num_classes=1000)
    for index, sizes in {0: (8 * 49, 16), 3: (16, 16), 6: (16, 1000)}.items():  # it has no option for these
        oracle.classifier[index] = torch.nn.Linear(*sizes)
    return oracle


SMALL = {
    "vgg11_bn": ({"channels": (4, 8, 8, 8, 8), "hidden": 16}, small_vgg),
    "vit_b16": ({"width": 24, "depth": 2, "num_heads": 3}, partial(tv.VisionTransformer, 64, 16, 2, 3, 24, 96)),
    "resnet18": ({"depths": (1, 2, 1, 1)}, partial(tv.ResNet, tv.resnet.BasicBlock, [1, 2, 1, 1])),
    "resnet50": ({"depths": (2, 1, 1, 1)}, partial(tv.ResNet, tv.resnet.Bottleneck, [2, 1, 1, 1])),
    "alexnet_tv": ({}, tv.alexnet),
    "convnext_tiny": ({"drop_path": 0.1}, tv.convnext_tiny),
    "efficientnet_b0": ({}, tv.efficientnet_b0),
}


@pytest.mark.parametrize("name", SMALL)
def test_training_in_float64(name, measured):
    """With one seed, dropout draws the same masks on both sides only if it stands in the same places."""
    options, build = SMALL[name]
    model = create_model(name, image_size=64, **options)
    module, _ = random_twin(model)
    images, results = to_channels_first(random_images(model)).double(), []
    for network in (loaded(build, module), module):
        torch.manual_seed(0)
        logits = network.double().train()(images)
        torch.nn.functional.cross_entropy(logits, torch.tensor([0, 1])).backward()
        results.append([logits.detach(), *(weights.grad for weights in network.parameters()), *network.buffers()])
    error = max(relative_error(ours, theirs, largest=1) for theirs, ours in zip(*results, strict=True))
    assert measured("torch_ref against torchvision, float64 gradients", error) < 1e-9


@pytest.mark.parametrize("name", ["lenet5", "alexnet", "vgg11_bn", "vit_compact", "resnet18"])
def test_the_reference_compiles_as_one_graph(name):
    with torch.device("meta"):
        module = torch_ref.create_model(name).to(memory_format=torch.channels_last)
        images = torch.empty(2, module.in_channels, module.image_size, module.image_size)
    assert torch.compile(module, fullgraph=True, backend="eager")(images).shape == (2, module.num_classes)
