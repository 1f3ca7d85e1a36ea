"""Configs, and the hub's client against a server on this machine. Nothing here needs PyTorch."""

import json
import os
import subprocess
import sys
from functools import partial

import pytest
from huggingface_hub import constants
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxvision as jv
from jaxvision.convert.description import Unsupported
from jaxvision.convert.families import converter_of
from jaxvision.convert.libraries import timm as timm_config
from jaxvision.convert.libraries import transformers as transformers_config
from jaxvision.store import saved_model
from jaxvision.store.tensors import write_safetensors
from tests.convert.samples import narrow, random_state

MODEL = narrow("vit_b16")
TIMM = {
    "architecture": "vit_tiny_patch16_224",
    "num_classes": 5,
    "global_pool": "token",
    "label_names": list("abcde"),
    "model_args": {"embed_dim": 16, "depth": 2, "num_heads": 2, "patch_size": 4, "img_size": 12, "mlp_ratio": 4},
    "pretrained_cfg": {
        "input_size": [3, 12, 12],
        "mean": [0.5] * 3,
        "std": [0.5] * 3,
        "crop_pct": 0.9,
        "interpolation": "bicubic",
    },
}
VIT = {"model_type": "vit", "hidden_size": 16, "intermediate_size": 64, "num_hidden_layers": 2, "num_channels": 3}
VIT |= {
    "num_attention_heads": 2,
    "patch_size": 4,
    "image_size": 12,
    "id2label": dict(zip("43210", "edcba", strict=True)),
}
RESNET = {"model_type": "resnet", "embedding_size": 64, "depths": [3, 4, 6, 3], "layer_type": "bottleneck"}
PROCESSOR = {"size": {"height": 12, "width": 12}, "resample": 2, "image_mean": [0.5] * 3, "image_std": 0.5}
PROCESSOR |= {"rescale_factor": 1 / 255, "do_center_crop": True, "crop_size": 12, "image_processor_type": "ViT"}
OURS = json.loads(
    saved_model.dump_config(saved_model.make_config(MODEL, jv.Preprocess(12, (0.5,) * 3, (0.5,) * 3), list("abcde")))
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("repository")
    write_safetensors(folder / "model.safetensors", converter_of(MODEL).timm_state(random_state(MODEL), MODEL))
    return folder


def load(folder, config, **options):
    (folder / "config.json").write_text(config if isinstance(config, str) else json.dumps(config))
    return jv.load(folder, **options)


def with_arguments(**arguments):
    return TIMM | {"model_args": TIMM["model_args"] | arguments}


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (TIMM | {"architecture": "vit_base_patch16_clip_quickgelu_224"}, "Missing key.*norm_pre"),
        (TIMM | {"architecture": "hf-hub:someone/net"}, "has no architecture 'hf-hub:someone/net'"),
        (TIMM | {"global_pool": "avg"}, "Missing key.*fc_norm"),
        (with_arguments(init_values=1e-5), "lack .*scale_1"),
        (with_arguments(qk_norm=True), "Missing key.*q_norm"),
        (with_arguments(init_values=1e-5, depth=10**6), "depth must be .* not 1000000"),
        (with_arguments(qk_norm=True, embed_dim=2**16), "far more than it has"),
        (with_arguments(img_size=[12, 16]), "Input width"),
        (with_arguments(depth=3), "lack encoder.layers.encoder_layer_2"),
        (TIMM | {"num_classes": 6}, r"has shape \[5"),
        (TIMM | {"label_names": ["a"]}, "1 class names"),
        (TIMM | {"pretrained_cfg": TIMM["pretrained_cfg"] | {"crop_mode": "border"}}, "crop_mode='border'"),
        (
            {"architecture": "resnet50", "pretrained_cfg": {}, "model_args": {"stem_type": "deep"}},
            "Missing key.*conv1.0",
        ),
        ({"architecture": "resnet50", "pretrained_cfg": {}}, "weights of a ViT"),
        (VIT | {"qkv_bias": False}, "lack|no place"),
        (VIT | {"model_type": "gpt2"}, "model_type='gpt2'"),
        (VIT | {"problem_type": "multi_label_classification"}, "problem_type"),
        (VIT | {"auto_map": {"AutoModel": "their.Code"}}, "auto_map"),
        (RESNET | {"downsample_in_bottleneck": True}, "lack|cannot build"),
        (OURS | {"format_version": 3}, "Upgrade jaxvision"),
        ({"learning_rate": 0.1}, "not jaxvision's, timm's or transformers'"),
        ('{"architecture": ', "not valid JSON"),
        ("[" * 100_000, "not valid JSON"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_config_is_refused_by_name_even_when_the_shapes_fit(folder, config, cause):
    with pytest.raises(jv.InputError, match=cause):
        load(folder, config)


@pytest.mark.parametrize(
    ("config", "setting"),
    [
        (TIMM | {"architecture": "resnetblur18"}, "resnetblur18"),
        (with_arguments(act_layer="silu"), "act_layer='silu'"),
        (VIT | {"hidden_act": "relu"}, "hidden_act='relu'"),
        (VIT | {"is_causal": True}, "is_causal=True"),
        (RESNET | {"downsample_in_bottleneck": True}, "downsample_in_bottleneck=True"),
        (RESNET | {"downsample_in_first_stage": True}, "downsample_in_first_stage=True"),
    ],
)
def test_a_setting_that_changes_the_function_never_gives_a_hand_written_model(config, setting):
    with pytest.raises(Unsupported, match=setting):
        timm_config.read_config(config) if "architecture" in config else transformers_config.read_config(config, None)


def test_labels_go_by_their_index_and_placeholders_are_no_names(folder):
    assert load(folder, VIT).class_names == list("abcde")
    assert load(folder, VIT | {"id2label": {n: f"LABEL_{n}" for n in range(5)}}).class_names is None
    assert load(folder, "\ufeff" + json.dumps(VIT)).preprocess is None


def test_imagenet_names_need_more_than_a_count_of_1000():
    config = {"architecture": "resnet18", "num_classes": 1000}
    assert timm_config.read_config(config | {"pretrained_cfg": {"tag": "a1_in1k"}}).class_names[0] == "tench"
    assert timm_config.read_config(config | {"pretrained_cfg": {}}).class_names is None


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.just(10**400) | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["0", "height", "a"]), inner),
    max_leaves=4,
)


def damaged(data, document):
    key = data.draw(st.sampled_from(sorted(document)))
    deeper = isinstance(document[key], dict) and data.draw(st.integers(0, 3))
    return document | {key: damaged(data, document[key]) if deeper else data.draw(VALUES)}


@pytest.mark.parametrize(
    ("document", "read"),
    [
        (TIMM, timm_config.read_config),
        (VIT, partial(transformers_config.read_config, processor=PROCESSOR)),
        (RESNET, partial(transformers_config.read_config, processor=PROCESSOR)),
        (PROCESSOR, partial(transformers_config.read_config, VIT)),
        (OURS, saved_model.parse_config),
    ],
)
@settings(max_examples=200)
@given(data=st.data())
def test_any_config_gives_a_result_or_a_clear_error(document, read, data):
    try:
        assert read(damaged(data, document))
    except jv.InputError as error:
        assert len(str(error)) < 2000


def publish(server, folder):
    (folder / "config.json").write_text(json.dumps(VIT))
    for revision in ("main", server.commit):
        server.files |= {f"/someone/net/resolve/{revision}/{file.name}": file.read_bytes() for file in folder.iterdir()}


@pytest.fixture
def hub(server, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    monkeypatch.setattr(
        constants, "HUGGINGFACE_CO_URL_TEMPLATE", server.url + "/{repo_id}/resolve/{revision}/{filename}"
    )
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.chdir(tmp_path)
    return server


def test_every_file_comes_from_one_commit_and_only_once(hub, folder):
    publish(hub, folder)
    assert jv.load("someone/net").class_names == list("abcde")
    assert all(hub.commit in path for path in hub.requests if "resolve" in path and "/config.json" not in path)
    hub.requests.clear()
    jv.load("hf:someone/net@main")
    assert hub.requests == ["/someone/net/resolve/main/config.json"]


def test_a_timeout_of_years_does_not_overflow(hub, folder, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 10**9)
    publish(hub, folder)
    assert jv.load("someone/net").class_names == list("abcde")


def test_an_unknown_repository_is_named(hub):
    with pytest.raises(jv.InputError, match=r"someone/else: .* no repository of this name"):
        jv.load("someone/else")


@pytest.mark.parametrize("name", ["runs/typo", "missing/net.pt", "/no/such", "resnet18", "", "~nobody-here/x"])
def test_a_mistyped_path_is_not_sent_to_the_hub(hub, tmp_path, name):
    (tmp_path / "runs").mkdir()
    with pytest.raises(jv.InputError, match="No such file or folder"):
        jv.load(name)
    assert not hub.requests


def test_without_a_network_the_cache_serves_and_pytorch_is_never_imported(hub, folder, tmp_path):
    publish(hub, folder)
    jv.load("someone/net")
    hub.shutdown()
    hub.server_close()
    script = (
        "import sys, jaxvision as jv; print(jv.load('someone/net').class_names, 'torch' in sys.modules, flush=True)"
    )
    script += "; from jaxvision.cli.main import main; main(['convert', 'someone/other', 'out'])"
    environment = os.environ | {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(tmp_path / "hub")}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    result = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert (result.stdout, result.returncode) == (f"{list('abcde')} False\n", 2)
    assert "someone/other: Could not reach the Hugging Face hub" in result.stderr
    assert result.stderr.count("\n") == 1
