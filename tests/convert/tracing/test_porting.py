"""Whole modules: what ports, what is refused, and what a port can then do."""

import json
import os
import random
import subprocess
import sys
import time

import flax.linen
import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict
from PIL import Image

import jaxvision as jv
from jaxvision.data.settings import Augment
from jaxvision.explain import explain
from jaxvision.export import export
from jaxvision.models.stages import stage_shapes
from tests.convert.samples import error, identical

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.usefixtures("seeded")

from torch import nn  # noqa: E402
from torch.nn import functional as F  # noqa: E402
from torch.nn.utils import prune  # noqa: E402

from tests.convert import own_models as own  # noqa: E402
from tests.convert.tracing import stand_ins  # noqa: E402
from tests.convert.tracing.stand_ins import CLASSIFIERS, Around  # noqa: E402

SMALL = torch.zeros(1, 3, 8, 8)
PLAIN = jv.Preprocess(16, (0.5,) * 3, (0.25,) * 3)
DATA = np.random.default_rng(0).integers(256, size=(24, 16, 16, 3), dtype=np.uint8), np.arange(24) % 3


def last(x):
    return x.detach().permute(0, 2, 3, 1).numpy()


def tuned(start, out, **settings):
    return jv.train(jv.TrainConfig(**{"epochs": 1, "plots": False, "out": out} | settings), start, DATA)


@pytest.fixture(scope="module")
def resnet():
    torch.manual_seed(0)
    module = stand_ins.SmallResNet()
    return module, jv.from_torch(module, example=torch.zeros(1, 3, 16, 16), preprocess=PLAIN)


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_definitions_that_people_copy(name, trained):
    build, shape = CLASSIFIERS[name]
    module, images = trained(build()).eval(), torch.randn(7, *shape)
    classifier = jv.from_torch(module, example=images[:1])
    assert classifier.model.program.heads and not classifier.model.program.untrainable
    assert error(jax.nn.log_softmax(classifier(last(images))), module(images).log_softmax(1).detach()) < 1e-5
    back = jv.to_torch(classifier, into=module)
    assert back is module and error(classifier(last(images[:1])), classifier(last(images))[:1]) < 1e-5


def test_a_convolutional_net_keeps_its_paths_and_has_no_transposes(resnet):
    module, classifier = resnet
    assert "transpose" not in {step.word for step in classifier.model.program.steps}
    assert list(stage_shapes(classifier.model)) == ["stem", "norm", "low", "middle", "high", "head"]
    kernel = classifier.variables["params"]["low"]["1"]["a"]["kernel"]
    assert np.array_equal(kernel, module.low[1].a.weight.detach().permute(2, 3, 1, 0))
    assert classifier.features(np.zeros((2, 16, 16, 3), np.float32)).shape == (2, 16)
    with pytest.raises(jv.InputError, match=r"\[batch, 16, 16, 3\].*no other image size"):
        classifier(np.zeros((1, 20, 20, 3), np.float32))


def test_a_norm_takes_its_activation_along_unless_something_else_reads_it():
    class Twice(nn.Module):
        def __init__(self):
            super().__init__()
            self.alone, self.shared = nn.BatchNorm2d(3), nn.BatchNorm2d(3)

        def forward(self, x):
            y = self.shared(F.silu(self.alone(x)))
            return F.relu(y) + y + x

    program = jv.port(Twice(), SMALL)[0].program  # which proves its outputs and gradients
    assert [program.steps[number + 1].word for number in program.activated_norms] == ["nn.silu"]
    assert not program.untrainable


def test_a_dense_model_gives_its_tree_with_channels_last(trained):
    module, images = trained(stand_ins.UNet()).eval(), torch.randn(5, 3, 8, 12)
    model, variables = jv.port(module, images[:1])
    ours, theirs = jax.jit(model.apply)(variables, last(images)), module(images)
    assert error(ours["mask"], last(theirs["mask"])) < 1e-5 and ours["extras"][1] is None
    assert error(ours["extras"][0], theirs["extras"][0].detach()) < 1e-5


def test_dropout_and_stochastic_depth_keep_their_rates_and_shapes():
    from torchvision.ops import StochasticDepth

    layers = {"each": nn.Dropout(0.2), "maps": nn.Dropout2d(0.4), "whole": StochasticDepth(0.6, "row")}
    for axes, (name, layer) in zip([(), (1, 2), (1, 2, 3)], layers.items(), strict=True):
        model, variables = jv.port(layer, SMALL)
        y = np.asarray(model.apply(variables, np.ones((2000, 8, 8, 3), "f"), True, rngs={"dropout": jax.random.key(0)}))
        assert (y == 0).mean() == pytest.approx(layer.p, abs=0.03), name
        assert y.max() == pytest.approx(1 / (1 - layer.p)) and np.array_equal(y.min(axes), y.max(axes))


class Halved(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, g):
        return g / 2


def branching(_, x):
    return x if x.mean() > 0 else -x


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (branching, r"control flow depends on the data, in 0 \(.*test_porting.py, line \d+: return x if x.mean"),
        (lambda _, x: x * x.sum().item(), "depends on the data"),
        (lambda _, x: torch.fft.rfft2(x).abs(), r"aten.fft_rfft2.* in 0 \(.*stand_ins.py, line \d+: return self.fc"),
        (lambda _, x: F.dropout(x), "random numbers in evaluation"),
        (lambda _, x: x / len(x), "batch size"),
        (lambda _, x: x if len(x) > 1 else -x, "batch size"),
        (lambda _, x: x.half().float(), "16 bits"),
        (lambda _, x: torch.from_numpy(x.detach().numpy()), "cannot be traced"),
        (lambda _, x: x * 0, "hardly depends"),
    ],
)
def test_what_cannot_be_ported_is_refused_with_its_place(function, cause):
    with pytest.raises(jv.InputError, match=cause):
        jv.from_torch(nn.Sequential(Around(function)), example=SMALL)


def warming(module, x):
    module.steps += module.training
    return x * (module.steps < 1000)


def hooked():
    module = Around(lambda _, x: x)
    module.conv.weight.register_hook(lambda g: 2 * g)
    return module


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: Around(lambda _, x: Halved.apply(x)), "gradient.* differs"),
        (lambda: Around(warming, steps=0), "changes steps"),
        (lambda: Around(lambda m, x: m.norm(Halved.apply(x)), norm=nn.BatchNorm2d(4)), "gradient.* differs"),
        (hooked, "gradient of conv.weight differs"),
        (lambda: Around(lambda m, x: x * (random.random() if m.training else 1)), "Python's or NumPy's"),
        (lambda: Around(lambda m, x: m.norm(x), norm=nn.BatchNorm2d(4, momentum=None)), "In training mode"),
        (lambda: Around(lambda m, x: m.c(x), c=nn.utils.parametrizations.spectral_norm(nn.Conv2d(4, 4, 1))), "changes"),
    ],
)
def test_what_would_train_differently_only_predicts(build, cause, tmp_path):
    module, images = build().eval(), torch.randn(2, 3, 16, 16)
    jv.from_torch(module, example=images, preprocess=PLAIN).save(tmp_path / "saved")
    classifier = jv.load(tmp_path / "saved")
    assert error(classifier(last(images)), module(images).detach()) < 1e-5
    with pytest.raises(jv.InputError, match=cause):
        tuned(classifier, tmp_path / "run")


def unusual():
    module = Around(lambda m, x: m.twin(m.norm(m.once(m.once(x))) + m.scaled(x)), norm=nn.BatchNorm2d(4))
    module.once, module.twin, module.scaled = (nn.Conv2d(4, 4, 1) for _ in range(3))
    module.twin.weight = module.once.weight
    module.norm.bias.requires_grad_(False).data += 1
    nn.utils.parametrizations.weight_norm(module.scaled)
    prune.random_unstructured(module.conv, "weight", 0.5)
    return module


def test_tied_frozen_pruned_and_parametrised_weights_train_and_come_back(tmp_path):
    module = unusual()
    start = jv.from_torch(module, example=torch.zeros(1, 3, 16, 16), preprocess=PLAIN)
    same = jv.to_torch(start, into=unusual()).state_dict()
    assert all(torch.equal(same[key], value) for key, value in module.state_dict().items())
    result = tuned(start, tmp_path / "run", decay_all=True)
    back = jv.to_torch(jv.load(result.folder), into=unusual()).eval()
    moved = {key for key, value in module.state_dict().items() if not torch.equal(back.state_dict()[key], value)}
    assert module.state_dict().keys() - moved == {"norm.bias", "norm.num_batches_tracked", "conv.weight_mask"}
    images = torch.randn(2, 3, 16, 16)
    assert back.twin.weight is back.once.weight and error(result.classifier(last(images)), back(images).detach()) < 1e-5


class Caching(nn.Module):
    """It keeps a table for evaluation, as LeViT does."""

    def __init__(self):
        super().__init__()
        self.weight, self.cache = nn.Parameter(torch.rand(4, 1, 1)), {}

    def train(self, mode=True):
        self.cache = {} if mode else self.cache
        return super().train(mode)

    def forward(self, x):
        return x * (self.weight.exp() if self.training else self.cache.setdefault("table", self.weight.exp()))


def test_a_table_cached_from_weights_follows_them(tmp_path):
    module, images = Around(lambda m, x: m.inner(x), inner=Caching()).eval(), torch.randn(2, 3, 16, 16)
    with torch.no_grad():
        module(images)
    result = tuned(jv.from_torch(module, example=images, preprocess=PLAIN), tmp_path / "run", learning_rate=0.1)
    assert error(result.classifier(last(images)), jv.to_torch(result.classifier, module)(images).detach()) < 1e-5


def test_what_no_gradient_reaches_is_not_decayed(tmp_path):
    start = jv.from_torch(Around(lambda _, x: x.detach()), example=torch.zeros(1, 3, 16, 16), preprocess=PLAIN)
    before, after = (x.variables["params"] for x in (start, tuned(start, tmp_path / "run").classifier))
    assert identical(before["conv"], after["conv"]) and not identical(before["fc"], after["fc"])


def test_a_port_is_a_part_of_ones_own_model(trained):
    module, images = trained(stand_ins.Tutorial()).eval(), torch.randn(2, 3, 9, 9)
    backbone, weights = jv.port(module, images)
    model = flax.linen.Sequential([backbone, flax.linen.Dense(2)])
    variables = jax.jit(model.init)(jax.random.key(0), last(images))
    assert np.isnan(model.apply(variables, last(images))).all()  # until the buffers are in place
    variables = {name: variables[name] | {"layers_0": tree} for name, tree in weights.items()}
    head = variables["params"]["layers_1"]
    assert error(model.apply(variables, last(images)), module(images).detach().numpy() @ head["kernel"]) < 1e-5


def test_a_module_that_computes_something_else_is_left_as_it_is(resnet):
    other = stand_ins.SmallResNet()
    other.stem.padding_mode, before = "circular", other.stem.weight.clone()
    with pytest.raises(jv.InputError, match="computes something else"):
        jv.to_torch(resnet[1], into=other)
    assert torch.equal(other.stem.weight, before)
    with pytest.raises(jv.InputError, match=r"linear\.weight has the shape \[7, 16\]"):
        jv.to_torch(resnet[1], into=stand_ins.SmallResNet(classes=7))
    with pytest.raises(jv.InputError, match="into="):
        jv.to_torch(resnet[1])


@pytest.mark.parametrize("build", [own.LeNet, lambda: own.sequential_vit(lambda n: own.SeparateAttention(n, True))])
def test_a_hand_written_model_goes_back_into_the_users_class(build, trained):
    module = trained(build())
    classifier = jv.from_torch(module)
    assert type(classifier.model).__name__ in ("LeNet", "ViT")
    back = jv.to_torch(classifier, into=build()).state_dict()
    assert all(torch.equal(back[key], value) for key, value in module.state_dict().items())


@pytest.mark.parametrize(
    "settings", [{"freeze": "middle", "dtype": "bfloat16", "remat": True, "layer_decay": 0.5}, {"freeze": "body"}]
)
def test_fine_tuning_makes_a_head_and_holds_frozen_stages(resnet, tmp_path, settings):
    before = flatten_dict(resnet[1].variables)
    result = tuned(resnet[1], tmp_path / "run", **settings)
    after = flatten_dict(result.classifier.variables)
    moved = {path[1] for path in after if not np.array_equal(before[path], after[path])}
    assert moved == {"linear"} | ({"high"} if settings["freeze"] == "middle" else set())
    assert jv.to_torch(result.classifier, into=stand_ins.SmallResNet(classes=3)).linear.out_features == 3
    again = tuned(None, tmp_path / "run", resume=True, **settings)
    assert identical(again.classifier.variables, result.classifier.variables)


def test_a_backbone_gets_a_head_on_top(tmp_path):
    backbone = nn.Sequential(nn.Conv2d(3, 6, 3), nn.BatchNorm2d(6), nn.AdaptiveAvgPool2d(1)).eval()
    images = torch.randn(2, 3, 16, 16)
    classifier = jv.from_torch(backbone, example=images, num_classes=3)
    assert classifier(last(images)).shape == (2, 3)
    assert error(classifier.features(last(images)), backbone(images).detach().flatten(1)) < 1e-5


def test_a_port_is_summarised_explained_exported_and_compared(resnet, cli, tmp_path):
    module, classifier = resnet
    classifier.save(saved := tmp_path / "saved")
    Image.fromarray(DATA[0][0]).save(photo := tmp_path / "photo.png")
    summary = json.loads(cli("summary", saved, "--json").stdout)
    assert sum(layer["parameters"] for layer in summary["layers"]) == sum(x.numel() for x in module.parameters())
    assert explain(classifier, photo).method == "Grad-CAM at high"
    assert export(classifier, tmp_path / "model.jax") < 1e-5
    done = cli("parity", saved, "--module", f"{stand_ins.__file__}:SmallResNet", "--steps", 3)
    assert done.returncode == 0 and "3 steps of SGD" in done.stdout and "middle" in done.stdout
    spoilt = jax.tree.map(lambda x: x, classifier.variables)
    spoilt["params"]["middle"]["b"]["kernel"] *= 1.01
    assert (
        jv.compare(module, classifier.model, spoilt, torch.randn(2, 3, 16, 16), float64=False).first_mismatch
        == "middle"
    )


def test_a_ported_transformer_is_explained_by_its_attention(tmp_path):
    classifier = jv.from_torch(stand_ins.EinopsViT(), example=torch.zeros(1, 3, 16, 16), preprocess=PLAIN)
    found = explain(classifier, DATA[0][0])
    assert (found.method, found.heat.shape, found.heat.max()) == ("Attention rollout", (4, 4), 1)
    assert export(classifier, tmp_path / "model.jax") < 1e-5


@pytest.mark.slow
def test_two_devices_and_a_resumed_run_give_the_same_weights(command, tmp_path):
    depthwise = nn.Sequential(nn.Conv2d(4, 4, 3, groups=4), nn.BatchNorm2d(4), nn.Conv2d(4, 4, (1, 3), groups=2))
    module = Around(lambda m, x: m.inner(x), inner=depthwise)
    jv.from_torch(module, example=torch.zeros(1, 3, 16, 16), preprocess=PLAIN).save(tmp_path / "saved")
    flags = "train", "--weights", tmp_path / "saved", "--epochs", "2", "--optimizer", "sgd", "--no-plots"
    for name, count in ("one", "1"), ("two", "2"):
        settings = os.environ | {"JAX_NUM_CPU_DEVICES": count, "JAX_PLATFORMS": "cpu"}
        subprocess.run([*command, *flags, "--out", tmp_path / name], check=True, env=settings)
    with subprocess.Popen([*command, *flags, "--epochs", "30", "--out", tmp_path / "cut"]) as process:
        while process.poll() is None and not (tmp_path / "cut/model.safetensors").exists():
            time.sleep(0.01)
        process.kill()
    subprocess.run([*command, "train", "--resume", "--out", tmp_path / "cut"], check=True)
    subprocess.run([*command, *flags, "--epochs", "30", "--out", tmp_path / "whole"], check=True)
    one, two, cut, whole = (jv.load(tmp_path / name).variables for name in ("one", "two", "cut", "whole"))
    assert error(two["params"]["inner"]["0"]["kernel"], one["params"]["inner"]["0"]["kernel"]) < 1e-4
    assert identical(cut, whole)


def test_a_saved_port_needs_no_pytorch(resnet, tmp_path):
    resnet[1].save(tmp_path / "saved")
    script = "import sys; sys.modules['torch'] = None; import jaxvision as jv, numpy as np;"
    script += "print(jv.load(sys.argv[1]).predict(np.zeros((16, 16, 3), 'uint8'))[0]['top'][0]['probability'])"
    printed = subprocess.check_output([sys.executable, "-c", script, tmp_path / "saved"])
    assert float(printed) == pytest.approx(
        resnet[1].predict(np.zeros((16, 16, 3), "uint8"))[0]["top"][0]["probability"]
    )


@pytest.mark.parametrize("name", [None, "ported"])
def test_a_transformer_that_computes_only_its_last_class_token_can_be_frozen_there(name, tmp_path):
    timm = pytest.importorskip("timm")
    sizes = {"embed_dim": 16, "depth": 2, "num_heads": 2, "patch_size": 4, "img_size": 16, "num_classes": 3}
    start = jv.from_torch(timm.create_model("vit_tiny_patch16_224", **sizes), model=name, preprocess=PLAIN)
    assert name is None or len(start.model.program.first_token_only) == 8
    result = tuned(start, tmp_path / "run", freeze="blocks" if name else "block1", augment=Augment())
    held_out = jv.evaluate(result.classifier, DATA)
    assert held_out.loss == pytest.approx(result.scores["loss"], rel=1e-5)
