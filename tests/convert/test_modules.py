"""Live modules, and the files of people's own models."""

import copy
from functools import partial

import jax
import numpy as np
import pytest

import jaxvision as jv
from jaxvision.ported.model import Ported
from tests.convert.samples import NARROW, error, identical, images_for

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.usefixtures("seeded")

from safetensors.torch import save_file  # noqa: E402
from torchvision.models import VisionTransformer  # noqa: E402

import torch_ref  # noqa: E402
from tests.convert import own_models as own  # noqa: E402


def same(logits):
    return logits


@pytest.fixture
def file_of(tmp_path):
    def file_of(module):
        save_file(module.state_dict(), tmp_path / "own.safetensors")  # which forgets the order of declaration
        return tmp_path / "own.safetensors"

    return file_of


@pytest.mark.parametrize("name", NARROW)
def test_torch_ref_goes_there_and_back(name, trained, agree):
    module = trained(torch_ref.create_model(name, num_classes=5, **NARROW[name]))
    classifier = jv.from_torch(module)
    back = jv.to_torch(classifier)
    assert back.options == module.options
    assert all(torch.equal(value, back.state_dict()[key]) for key, value in module.state_dict().items())
    before = jax.tree.map(np.array, classifier.variables)
    agree(classifier, back)
    for tensor in (*module.state_dict().values(), *back.state_dict().values()):
        tensor += 1
    assert identical(classifier.variables, before)


def test_the_module_is_left_as_it_was_found():
    module = torch_ref.create_model("resnet50", num_classes=5, dtype=torch.bfloat16, **NARROW["resnet50"]).train()
    module.bn1.eval()
    before, generator = copy.deepcopy(module.state_dict()), torch.get_rng_state()
    classifier = jv.from_torch(torch.nn.DataParallel(module))
    assert (module.training, module.bn1.training) == (True, False)
    assert torch.equal(generator, torch.get_rng_state())
    assert all(torch.equal(value, module.state_dict()[key]) for key, value in before.items())
    assert {leaf.dtype for leaf in jax.tree.leaves(classifier.variables)} == {np.dtype("float32")}


def test_float64_survives_where_jax_has_it():
    module = torch_ref.create_model("resnet50", num_classes=5, **NARROW["resnet50"]).double()
    module.conv1.weight.data += 1e-12
    with jax.enable_x64():
        assert torch.equal(jv.to_torch(jv.from_torch(module)).conv1.weight, module.conv1.weight)


def test_everybodys_names_for_lenet_imply_no_defaults(tmp_path):
    state = torch_ref.create_model("lenet5").state_dict()
    torch.save(state, tmp_path / "ours.pt")
    torch.save({key.replace("head", "fc2"): value for key, value in state.items()}, tmp_path / "theirs.pt")
    for file in ("ours.pt", "theirs.pt"):
        with pytest.raises(jv.InputError, match=r"--model lenet5 .* assumes .*activation=relu; pool=avg"):
            jv.load(tmp_path / file)
        assert jv.load(tmp_path / file, model="lenet5").model == jv.create_model("lenet5")


def test_an_all_zero_head_does_not_hide_the_encoder():
    module = VisionTransformer(12, 4, 2, 4, 16, 64, num_classes=5, norm_layer=partial(torch.nn.LayerNorm, eps=1e-3))
    classifier = jv.from_torch(module)
    assert (classifier.model.num_heads, classifier.model.eps) == (4, 1e-3)
    assert not classifier.variables["params"]["head"]["kernel"].any()
    with pytest.raises(jv.InputError, match="output differs"):
        jv.from_torch(module, num_heads=2)


@pytest.mark.parametrize(
    ("build", "form", "seen"),
    [
        (own.LeNet, jax.nn.log_softmax, {"activation": "tanh", "pool": "max", "padding": 2, "image_size": 28}),
        (own.alexnet, jax.nn.softmax, {"variant": "paper", "image_size": 227, "dropout": 0.25}),
        (partial(own.vgg, (2, 1, 1, 1, 2)), same, {"depths": (2, 1, 1, 1, 2), "batch_norm": False}),
        (
            partial(own.sequential_vit, partial(own.SeparateAttention, fixed=True)),
            same,
            {"num_heads": 4, "pool": "mean"},
        ),
        (own.EncoderViT, same, {"num_heads": 2, "pool": "cls", "mlp_width": 24, "attention_dropout": 0.1}),
    ],
)
def test_own_modules_show_their_options(build, form, seen, trained, agree):
    module = trained(build())
    classifier = jv.from_torch(
        module, **{"dropout": 0.1} if build is own.EncoderViT else {}
    )  # none after its embedding
    assert {key: getattr(classifier.model, key) for key in seen} == seen
    agree(classifier, module, form)


@pytest.mark.parametrize(
    ("build", "form", "asked", "answer"),
    [
        (
            own.LeNet,
            jax.nn.log_softmax,
            "activation=relu; pool=avg",
            {"model": "lenet5", "activation": "tanh", "pool": "max", "image_size": 28},
        ),
        (
            own.alexnet,
            jax.nn.softmax,
            "variant",
            {"model": "alexnet", "variant": "paper", "lrn": False, "dropout": 0.25},
        ),
        (own.vgg, same, "--model vgg11", {"model": "vgg11", "image_size": 32}),
        (
            own.sequential_vit,
            same,
            "num_heads=... --option attention_scaling=...",
            {"model": "vit_b16", "depth": 2, "num_heads": 4, "attention_scaling": "after_softmax"},
        ),
        (
            own.EncoderViT,
            same,
            "num_heads=... --option eps=... --option pool=...",
            {"model": "vit_b16", "depth": 2, "num_heads": 2, "eps": 1e-5, "pool": "cls"},
        ),
    ],
)
def test_a_file_asks_for_what_it_does_not_show(build, form, asked, answer, file_of, trained, agree):
    module = trained(build())
    with pytest.raises(jv.InputError, match=asked):
        jv.load(file_of(module))
    classifier = jv.load(file_of(module), **answer)
    assert (classifier.preprocess, classifier.class_names) == (None, None)
    agree(classifier, module, form)


def test_layers_that_nothing_orders_are_refused_from_a_file(tmp_path):
    state = {key.replace("18.", "left."): value for key, value in own.vgg().state_dict().items()}
    torch.save(state, tmp_path / "vgg.pt")
    with pytest.raises(jv.InputError, match=r"order of .*left.* is ambiguous"):
        jv.load(tmp_path / "vgg.pt", depths=(1, 1, 2, 2, 2))


@pytest.mark.parametrize(
    "key", ["embed.projection.0.weight", "last.weight", "stack.1.linear1.weight", "embed.positions"]
)
def test_an_empty_tensor_in_a_vit_of_ones_own_is_refused(tmp_path, key):
    state = own.EncoderViT().state_dict()
    torch.save(state | {key: state[key][:0]}, tmp_path / "vit.pt")
    with pytest.raises(jv.InputError):
        jv.load(tmp_path / "vit.pt", model="vit_b16", depth=2, num_heads=2, eps=1e-5, pool="cls")


def changed(name, change):
    module = torch_ref.create_model(name, num_classes=5, **NARROW[name])
    change(module)
    return module


@pytest.mark.parametrize(
    ("build", "name", "cause"),
    [
        (lambda: own.LeNet(activation=torch.nn.ReLU6()), "lenet5", "hardtanh|relu6"),
        (lambda: own.LeNet(activation=torch.sin), "lenet5", "uses sin"),
        (lambda: own.sequential_vit(gelu="tanh"), "vit_b16", "tanh form of GELU"),
        (lambda: changed("resnet50", lambda m: setattr(m.bn1, "eps", 1e-3)), "resnet50", "BatchNorm with eps=0.001"),
        (lambda: changed("resnet50", lambda m: setattr(m.conv1, "padding", (2, 2))), "resnet50", "output differs"),
        (lambda: changed("lenet5", lambda m: m.register_forward_pre_hook(lambda _, x: x[0] + 1)), "lenet5", "differs"),
    ],
)
def test_a_module_that_no_family_computes_is_ported_unless_one_is_named(build, name, cause, trained, agree):
    module = trained(build())
    with pytest.raises(jv.InputError, match=f"({cause}).*it is ported as it is"):
        jv.from_torch(module, model=name, **{key: x for key, x in NARROW[name].items() if key.startswith("depth")})
    classifier = jv.from_torch(module)
    assert isinstance(classifier.model, Ported)
    agree(classifier, module, jax.nn.log_softmax if isinstance(module, own.LeNet) else same)


@pytest.mark.parametrize(
    ("build", "options"),
    [
        (partial(own.vgg, (2, 1, 1, 1, 2), True), {"image_size": 32, "dropout": 0}),
        (own.sequential_vit, {"attention_scaling": "after_softmax"}),
        (partial(own.sequential_vit, partial(own.SeparateAttention, fixed=True, names="abc")), {"qkv_order": "kqv"}),
        (
            partial(own.sequential_vit, own.InterleavedAttention),
            {"attention_scaling": "width", "qkv_packing": "interleaved"},
        ),
    ],
)
def test_a_family_that_would_train_otherwise_is_taken_only_on_request(build, options, trained, agree):
    module = trained(build())
    port, family = jv.from_torch(module), jv.from_torch(module, **options)
    assert isinstance(port.model, Ported) and not isinstance(family.model, Ported)
    agree(port, module)
    agree(family, module)


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: own.LeNet(activation=torch.zeros_like), "hardly depends"),
        (lambda: changed("lenet5", lambda m: m.head.bias.data.fill_(float("nan"))), "not finite"),
        (lambda: own.LeNet().to("meta"), "no weights yet"),
        (lambda: torch.nn.Linear(3, 3), "example="),
        (lambda: own.LeNet().state_dict(), "takes a torch.nn.Module"),
    ],
)
def test_a_module_that_cannot_be_verified_is_refused(build, cause):
    with pytest.raises(jv.InputError, match=cause):
        jv.from_torch(build())


def test_an_example_sets_the_size_and_unused_layers_are_reported(caplog):
    module = own.LeNet()
    module.spare = torch.nn.Linear(84, 84)
    module(torch.zeros(1, 1, 28, 28))  # leaves an activation with its graph on the module
    assert jv.from_torch(module, example=torch.randn(1, 1, 28, 28)).model.image_size == 28
    assert "Skipped spare.weight, spare.bias" in caplog.text
    with pytest.raises(jv.InputError, match=r"shape \[28, 28, 1\], channels first"):
        jv.from_torch(module, example=torch.zeros(1, 28, 28, 1))


def test_a_head_beside_the_backbone_is_adopted_and_announced_once(caplog, trained, agree):
    backbone = changed("resnet50", lambda m: setattr(m, "fc", torch.nn.Identity()))
    module = trained(torch.nn.Sequential(backbone, torch.nn.Dropout(), torch.nn.Linear(128, 5, bias=False)))
    agree(jv.from_torch(module, image_size=32, drop_path=0), module)
    assert caplog.text.count("Took 2 as the head") == 1


def test_a_backbone_is_verified_by_its_features_and_gets_a_head_on_request(trained):
    module = trained(changed("resnet50", lambda m: setattr(m, "fc", torch.nn.Identity()))).eval()
    with pytest.raises(jv.InputError, match="no head"):
        jv.from_torch(module)
    classifier = jv.from_torch(module, num_classes=5)
    images = images_for(classifier.model)
    assert error(classifier.features(images), module(torch.from_numpy(images).permute(0, 3, 1, 2)).detach()) < 1e-5


def test_the_command_line_checks_a_file_against_its_class(cli, tmp_path, trained, agree):
    module = trained(own.LeNet(classes=3))
    torch.save({"state_dict": {f"net.{key}": value for key, value in module.state_dict().items()}}, tmp_path / "a.ckpt")
    command = ("convert", tmp_path / "a.ckpt", tmp_path / "out", "--module", f"{own.__file__}:LeNet")
    refused = cli(*command)
    assert (refused.returncode, "out.weight has shape [3, 84]" in refused.stderr) == (2, True)
    result = cli(*command, "--module-args", '{"classes": 3}')
    assert (result.returncode, "Verified" in result.stderr) == (0, True)
    agree(jv.load(tmp_path / "out"), module, jax.nn.log_softmax)
