"""Starting from weights: heads, frozen stages, rates by stage, and features computed once."""

import logging
import shutil

import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict

import jaxvision as jv
from jaxvision.data.settings import Augment
from jaxvision.models.stages import variable_shapes
from jaxvision.training import defaults, freezing, inputs, programs
from jaxvision.training.optimizers import make_optimizer
from jaxvision.training.plan import new_plan

RESNET = {"width": 2, "depths": (1, 1, 1, 1), "image_size": 16}
VIT = {"width": 8, "depth": 2, "num_heads": 2, "mlp_width": 8, "image_size": 8}


def save(folder, name, options, class_names=("a", "b", "c", "d"), preprocess=True):
    model = jv.create_model(name, num_classes=len(class_names), **options)
    random = np.random.default_rng(0)

    def draw(path, like):
        low = 0.5 if path[-1].key in ("var", "scale") else -0.5
        return random.uniform(low, low + 1, like.shape).astype(np.float32)

    variables = jax.tree.map_with_path(draw, variable_shapes(model))
    preprocess = jv.Preprocess(model.image_size, (0.4, 0.5, 0.6), (0.2, 0.3, 0.4)) if preprocess else None
    jv.Classifier(model, variables, preprocess, class_names).save(folder)
    return str(folder)


def changed(result, source):
    """The stages in which any weight or statistic differs from the source's."""
    before, after = (flatten_dict(classifier.variables) for classifier in (jv.load(source), result.classifier))
    return {path[1] for path in before if not np.array_equal(before[path], after[path])}


def test_defaults_bring_the_preprocessing_and_a_new_head(fit, tmp_path):
    source = save(tmp_path / "source", "vit_compact", VIT)
    result = fit(weights=source, learning_rate=None, options={"drop_path": 0.1}, remat=True, dtype="bfloat16")
    saved = jv.load(result.folder)
    assert saved.class_names == ["0", "1", "2"] and saved.preprocess.mean == (0.4, 0.5, 0.6)
    assert result.config.learning_rate < 1e-3 and saved.model.drop_path == 0.1
    assert changed(result, source) == {"embed", "block0", "block1", "norm", "head"}
    assert {leaf.dtype for leaf in jax.tree.leaves(saved.variables)} == {np.dtype("float32")}
    assert jv.evaluate(saved, fit.data).loss == pytest.approx(result.scores["loss"], rel=1e-6)


@pytest.mark.parametrize(("names", "kept"), [(("0", "1", "2"), True), (("2", "1", "0"), False), ("abc", False)])
def test_the_head_is_kept_only_for_the_same_classes(fit, tmp_path, names, kept):
    source = save(tmp_path / "source", "vit_compact", VIT, list(names))
    _, variables = new_plan(jv.TrainConfig(weights=source), None, fit.data)
    old = jv.load(source).variables["params"]["head"]["kernel"]
    assert np.array_equal(variables["params"]["head"]["kernel"], old) == kept


def test_weights_without_preprocessing_get_that_of_the_data(fit, tmp_path, caplog):
    source = save(tmp_path / "source", "vit_compact", VIT, preprocess=False)
    plan, _ = new_plan(jv.TrainConfig(weights=source), None, fit.data)
    assert plan.preprocess.mean[0] == pytest.approx(fit.data["train"][0].mean() / 255)
    assert "own statistics" in caplog.text


def test_frozen_stages_keep_weights_and_statistics_and_have_no_optimizer_state(fit, tmp_path):
    source = save(tmp_path / "source", "resnet18", RESNET)
    settings = {"weights": source, "freeze": "layer3_0", "augment": {"shift": 1}}
    assert changed(fit(**settings), source) == {"layer4_0", "head"}
    plan, _ = new_plan(jv.TrainConfig(**settings), None, fit.data)
    paths = str(list(jax.tree.leaves_with_path(programs.state_shapes(plan).opt_state)))
    assert "layer4_0" in paths and "layer3_0" not in paths and "stem" not in paths


@pytest.mark.parametrize(("name", "options", "freeze"), [("resnet18", RESNET, "body"), ("vit_compact", VIT, "block0")])
def test_features_computed_once_give_the_same_run(fit, tmp_path, monkeypatch, caplog, name, options, freeze):
    settings = {"weights": save(tmp_path / "source", name, options), "freeze": freeze, "optimizer": "sgd"}
    with caplog.at_level(logging.INFO, "jaxvision"):
        once = fit("once", **settings, augment=None if freeze == "body" else Augment())
    assert "once, for 104 images" in caplog.text
    monkeypatch.setattr(inputs, "cached_stage", lambda plan: None)
    always = fit("always", **settings, augment=Augment())
    for key in "loss", "val_loss":
        assert [row[key] for row in once.history] == pytest.approx([row[key] for row in always.history], rel=1e-4)
    assert once.history[-1]["loss"] != pytest.approx(once.history[0]["loss"], rel=1e-3)


def test_a_checkpoint_resumes_without_the_source_and_a_run_never_replaces_its_source(fit, outcome, tmp_path):
    settings = {"weights": save(tmp_path / "source", "resnet18", RESNET), "freeze": "body", "optimizer": "sgd"}
    with pytest.raises(jv.InputError, match="would replace the weights"):
        fit("source", **settings, overwrite=True)
    folder = fit(**settings).folder
    whole = outcome(folder)
    for lost in folder / "checkpoints", tmp_path / "source":
        shutil.rmtree(lost)
        (folder / "result.json").unlink()
        assert outcome(fit(**settings, resume=True).folder) == whole


@pytest.mark.parametrize(
    ("freeze", "cut", "rates"),
    [
        ("conv5_3", "pool5", {"fc1": 0.25, "fc2": 0.5, "head": 7}),
        ("fc1", "fc1", {"fc2": 0.5, "head": 7}),
        ("body", "fc2", {"head": 7}),
    ],
)
def test_rates_fall_from_the_head_and_the_cut_is_the_smallest_map(freeze, cut, rates):
    config = jv.TrainConfig(freeze=freeze, layer_decay=0.5, head_rate=7).over(defaults.GENERAL)
    stages = freezing.divide(jv.create_model("vgg16", image_size=64), config)
    assert (stages.cut, stages.rates, len(stages.frozen)) == (cut, rates, 16 - len(rates))


def test_the_vector_rate_leaves_kernels_and_the_head_alone():
    config = jv.TrainConfig(optimizer="sgd", learning_rate=1, weight_decay=0, schedule="constant", vector_rate=5)
    optimizer = make_optimizer(config.over(defaults.GENERAL), 1, 1, stage_rates={"embed": 0.5, "head": 7})
    shapes = variable_shapes(jv.create_model("vit_ti16", patch_size=4, **VIT))["params"]
    ones = jax.tree.map(lambda like: np.ones(like.shape, np.float32), shapes)
    steps = jax.tree.map(
        lambda step: -np.max(step), jax.jit(lambda p: optimizer.update(p, optimizer.init(p), p))(ones)[0]
    )
    assert steps["embed"] == {"cls": 2.5, "positions": 2.5, "patches": {"kernel": 0.5, "bias": 2.5}}
    assert steps["norm"] == {"scale": 5, "bias": 5} and steps["head"] == {"kernel": 7, "bias": 7}


@pytest.mark.parametrize("normalize", ["weights", "data"])
@pytest.mark.parametrize(("asked", "used"), [(None, "bilinear"), ("lanczos", "lanczos")])
def test_the_filter_can_be_chosen(fit, tmp_path, normalize, asked, used):
    source = save(tmp_path / "source", "vit_compact", VIT)
    plan, _ = new_plan(jv.TrainConfig(weights=source, normalize=normalize, interpolation=asked), None, fit.data)
    assert plan.preprocess.interpolation == used
