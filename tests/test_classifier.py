"""`Classifier`, its saved form, changes on load, and the `predict` and `convert` commands. No PyTorch is needed."""

import dataclasses
import json
import os
import pickle
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image

import jaxvision as jv
from jaxvision import classifier as classifier_module
from jaxvision.convert.state_dicts import to_variables
from jaxvision.store import saved_model
from jaxvision.store.tensors import write_safetensors
from tests.convert.samples import error, identical, images_for, narrow, random_state

NAMES = ["chat", "犬", "=1+1", "[bold]x", "bell\a"]


def synthetic(name, **options):
    model = narrow(name, **options)
    preprocess = jv.Preprocess(model.image_size, (0.5,) * model.in_channels, (0.25,) * model.in_channels)
    return jv.Classifier(model, to_variables(model, random_state(model)), preprocess, NAMES)


@pytest.fixture(scope="module")
def vit():
    return synthetic("vit_b16")


@pytest.fixture
def folder(vit, tmp_path):
    vit.save(tmp_path / "mon modèle")
    return tmp_path / "mon modèle"


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("写真 1")
    pixels = np.random.default_rng(0).integers(0, 256, (5, 12, 12, 3), np.uint8)
    for number, image in enumerate(pixels):
        Image.fromarray(image).save(folder / f"{number}.png")
    return folder, pixels


def test_a_saved_model_comes_back_whole(vit, folder):
    back = jv.load(folder)
    assert (back.model, back.preprocess, back.class_names) == (vit.model, vit.preprocess, NAMES)
    assert identical(back.variables, vit.variables)
    assert len({file.stat().st_mode for file in folder.iterdir()}) == 1


def test_saving_replaces_nothing_unasked_and_only_its_own_files(vit, folder):
    (folder / "notes.txt").write_text("mine")
    other = dataclasses.replace(vit, class_names=list("abcde"))
    for path, overwrite in ((folder, False), (folder / "notes.txt", True)):
        with pytest.raises(jv.InputError, match="already exists"):
            other.save(path, overwrite)
    assert jv.load(folder).class_names == NAMES
    other.save(folder, overwrite=True)
    assert (jv.load(folder).class_names, (folder / "notes.txt").read_text()) == (list("abcde"), "mine")


def test_the_record_of_training_images_follows_its_weights(vit, folder, tmp_path):
    (folder / "membership.npy").write_bytes(b"record")
    for target in (folder, tmp_path / "copy"):
        jv.load(folder).save(target, overwrite=True)
        assert jv.load(target).membership.read_bytes() == b"record"
    vit.save(tmp_path / "copy", overwrite=True)
    assert jv.load(tmp_path / "copy").membership is None


def test_a_failed_save_leaves_the_old_model(vit, folder, monkeypatch):
    def full_disk(path, _):
        path.write_bytes(b"half")
        raise OSError(28, os.strerror(28))

    monkeypatch.setattr(saved_model, "write_safetensors", full_disk)
    for target in (folder, folder / "new"):
        with pytest.raises(OSError, match="space"):
            dataclasses.replace(vit, class_names=None).save(target, overwrite=True)
    assert jv.load(folder).class_names == NAMES
    assert len(list(folder.iterdir())) == 2


def test_calls_run_in_float32_and_compose_with_transformations(vit):
    images = images_for(vit.model)
    logits = vit(images)
    assert identical(dataclasses.replace(vit, model=vit.model.clone(dtype=jnp.bfloat16))(images), logits)
    head = vit.variables["params"]["head"]
    assert error(np.asarray(vit.features(images)) @ head["kernel"] + head["bias"], logits) < 1e-5
    assert jax.jit(jax.grad(lambda x: vit(x)[:, 0].sum()))(images).any()
    assert error(jax.jit(lambda: vit(images))(), logits) < 1e-5
    with pytest.raises(jv.InputError, match="preprocessed floats"):
        vit(images.astype(np.uint8))
    with pytest.raises(jv.InputError, match="channels last"):
        vit(images.transpose(0, 3, 1, 2))


class Mine(nn.Module):
    classes: int = 5

    @nn.compact
    def __call__(self, images):
        return nn.Dense(self.classes)(images.reshape(len(images), -1))


def test_a_module_of_ones_own_is_saved_and_reloaded_with_that_module(vit, tmp_path, photos):
    images = images_for(vit.model)
    mine = jv.Classifier(Mine(), Mine().init(jax.random.key(0), images), vit.preprocess, NAMES)
    mine.save(tmp_path)
    assert jv.load(tmp_path, model=Mine()).predict(photos[0]) == mine.predict(photos[0])
    with pytest.raises(jv.InputError, match=r"Mine.*model="):
        jv.load(tmp_path)
    with pytest.raises(jv.InputError, match=r"needs \[6\]|needs \[432, 6\]"):
        jv.load(tmp_path, model=Mine(6))


def test_predictions_keep_their_order_across_padded_batches(vit, photos, monkeypatch):
    monkeypatch.setattr(classifier_module, "inference_batch_size", lambda *_: 2)
    expected = np.asarray(jax.nn.softmax(vit((photos[1] / 255 - 0.5) / 0.25)))
    predictions = vit.predict(photos[0], top_k=99)
    assert [Path(entry["path"]).name for entry in predictions] == [f"{n}.png" for n in range(5)]
    for entry, row in zip(predictions, expected, strict=True):
        assert [guess["label"] for guess in entry["top"]] == [NAMES[index] for index in np.argsort(-row)]
        np.testing.assert_allclose([guess["probability"] for guess in entry["top"]], np.sort(row)[::-1], atol=1e-5)


def test_predict_takes_images_in_any_form(vit, photos):
    folder, pixels = photos
    expected = [prediction["top"] for prediction in vit.predict(folder)]
    encoded = [(folder / f"{number}.png").read_bytes() for number in range(5)]
    for images in pixels, list(pixels), encoded, map(Image.fromarray, pixels):
        assert [prediction["top"] for prediction in vit.predict(images)] == expected
    for one in pixels[0], encoded[0], Image.fromarray(pixels[0]):
        assert vit.predict(one) == [{"path": "image 0", "top": vit.predict(folder / "0.png")[0]["top"]}]
    with pytest.raises(jv.InputError, match=r"not uint8 \[height, width, channels"):
        vit.predict(pixels[0].transpose(2, 0, 1))


def test_an_empty_batch_and_pickling(vit):
    images = images_for(vit.model)
    assert vit.predict([]) == [] and vit(images[:0]).shape == (0, 5) and vit.features(images[:0]).shape == (0, 16)
    assert np.array_equal(vit(images), pickle.loads(pickle.dumps(vit))(images))


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_one_broken_file_costs_no_other_prediction(cli, folder, photos, tmp_path, flags):
    (tmp_path / "cut.png").write_bytes((photos[0] / "0.png").read_bytes()[:60])
    done = cli("predict", folder, tmp_path / "cut.png", photos[0], *flags)
    assert done.returncode == 2 and "cut.png: it is damaged" in done.stderr
    assert done.stdout.count(".png") == 5 and "cut.png" not in done.stdout


def test_damaged_weights_give_no_prediction(vit, photos):
    broken = dataclasses.replace(vit, variables=jax.tree.map(lambda leaf: leaf * np.nan, vit.variables))
    with pytest.raises(jv.InputError, match="not finite"):
        broken.predict(photos[0])


def test_a_new_head_is_seeded_announced_and_nameless(tmp_path, caplog):
    (old := synthetic("lenet5")).save(tmp_path)
    new = jv.load(tmp_path, num_classes=3)
    assert (new.class_names, new.variables["params"]["head"]["kernel"].shape) == (None, (7, 3))
    assert "new head" in caplog.text
    assert identical(new.variables, jv.load(tmp_path, num_classes=3).variables)
    assert identical(new.variables["params"]["fc1"], old.variables["params"]["fc1"])
    assert identical(jv.load(tmp_path, num_classes=5).variables, old.variables)
    assert not identical(jv.load(tmp_path, new_head=True).variables, old.variables)


def test_grey_images_get_the_same_logits_with_one_channel_or_three(vit, folder, tmp_path):
    grey = jv.load(folder, in_channels=1)
    images = images_for(grey.model)
    grey.save(tmp_path / "grey")
    for colour in (vit, jv.load(tmp_path / "grey", in_channels=3)):
        assert error(colour(images.repeat(3, -1)), grey(images)) < 1e-5


def test_another_image_size_resamples_positions_and_keeps_the_crops_share(vit, tmp_path):
    dataclasses.replace(vit, preprocess=dataclasses.replace(vit.preprocess, resize=15)).save(tmp_path)
    larger = jv.load(tmp_path, image_size=24)
    assert larger.variables["params"]["embed"]["positions"].shape == (1, 37, 16)
    assert (larger.preprocess.size, larger.preprocess.resize) == (24, 30)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"width": 32}, "shapes for width=16"),
        ({"in_channels": 4}, "Only 1 and 3"),
        ({"image_size": 13}, "multiple of 4"),
        ({"class_names": ["a"]}, "1 class names"),
        ({"class_names": "abcde"}, "list of strings"),
        ({"preprocess": "cifar"}, "Preprocess"),
        ({"model": "resnet18"}, "not of resnet18"),
        ({"nun_heads": 2}, "Did you mean 'num_heads'"),
    ],
)
def test_impossible_changes_are_refused(folder, options, cause):
    with pytest.raises(jv.InputError, match=cause):
        jv.load(folder, **options)


def test_the_predict_command(cli, vit, folder, photos):
    result = cli("predict", folder, photos[0], "--json", "--top-k", 2)
    assert json.loads(result.stdout) == vit.predict(photos[0], top_k=2)
    text = cli("predict", folder, photos[0]).stdout
    assert all(label in text for label in ("犬", "[bold]x", r"bell\x07"))


def test_flags_supply_what_a_bare_file_lacks(cli, vit, tmp_path, photos):
    write_safetensors(file := tmp_path / "bare.safetensors", random_state(vit.model))
    (tmp_path / "names.txt").write_text("\r\n".join(NAMES) + "\r\n", "utf-8-sig")
    command = ["predict", file, photos[0], "--json"]
    for asked, answer in (
        ("--model vit_b16", ["--model", "vit_b16", "--option", "depth=2"]),
        ("num_heads", ["--num-heads", 2]),
        ("--mean", ["--mean", 0.5, "--std", 0.25]),
    ):
        result = cli(*command)
        assert (result.returncode, result.stdout, asked in result.stderr) == (2, "", True)
        command += answer
    assert json.loads(cli(*command, "--class-names", tmp_path / "names.txt").stdout) == vit.predict(photos[0])


def test_mistakes_get_one_message_and_status_2(cli, folder, photos, tmp_path):
    (tmp_path / "cut.png").write_bytes((photos[0] / "0.png").read_bytes()[:200])
    for arguments, cause in [
        (("predict", folder, tmp_path / "cut.png"), "cut.png"),
        (("predict", folder, tmp_path / "absent.png"), "absent.png"),
        (("predict", folder), "at least one image"),
        (("predict", folder, photos[0], "--top-k", 0), "--top-k"),
        (("predict", photos[0], photos[0]), "not a saved model"),
        (("convert", folder, folder), "already exists"),
        (("convert", folder, folder, "--to", "torch", "--overwrite"), "already exists as a folder"),
        (("convert", folder, tmp_path / "out.pt"), "--to torch"),
        (("convert", folder, tmp_path / "out", "--model", "vit_b17"), "Unknown model"),
    ]:
        result = cli(*arguments)
        assert (result.returncode, result.stdout, result.stderr.count("jaxvision ")) == (2, "", 1), arguments
        assert cause in result.stderr
    (folder / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:-4])
    assert "model.safetensors: This is not a whole" in cli("convert", folder, tmp_path / "out").stderr
    assert not (tmp_path / "out").exists()
