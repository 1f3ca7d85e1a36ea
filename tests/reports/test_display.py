"""What a notebook shows: tables in which users' text stays text, and pictures."""

import io
from html.parser import HTMLParser

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import jaxvision as jv
from jaxvision.convert.state_dicts import to_variables
from jaxvision.reports.notebook import html_table
from jaxvision.reports.text import printable
from tests.convert.samples import random_state

NAMES = ["$a$ \\(b\\)", "<img src=x>&amp;"]
OURS = {"div", "p", "br", "span", "table", "thead", "tbody", "tr", "th", "td"}
IMAGES = np.random.default_rng(0).integers(256, size=(24, 32, 32, 3), dtype=np.uint8)
DATA = IMAGES, NAMES * 12


def text_of(html):
    """Its text, if it has no tag but ours and nothing for MathJax in any one piece."""
    pieces, parser = [], HTMLParser()
    parser.handle_data = pieces.append
    parser.handle_starttag = lambda tag, _: tag in OURS or pytest.fail(tag)
    parser.feed(html)
    assert all(len(piece) == 1 or not {"$", "\\"} & set(piece) for piece in pieces)
    return "".join(pieces)


def classifier_of(name, **options):
    model = jv.create_model(name, num_classes=2, in_channels=3, image_size=32, **options)
    return jv.Classifier(model, to_variables(model, random_state(model)), jv.Preprocess.imagenet(32, 32), NAMES)


@given(st.text("<>&\"'$\\/;a \n\x1b"))
def test_any_text_stays_text(text):
    assert text_of(html_table([[text], [text]], notes=[text])) == 3 * printable(text)


def test_a_long_table_is_cut():
    assert text_of(html_table([["n"], *[["x"]] * 1000])) == f"n{'x' * 12}and 988 more rows"


def test_results_reports_data_sets_and_classifiers_show_their_labels_as_text(tmp_path):
    config = jv.TrainConfig(model="lenet5", epochs=1, optimizer="sgd", plots=False, out=tmp_path / "run")
    result, data = jv.train(config, data=DATA), jv.open_dataset(DATA)
    for shown in (
        result,
        result.classifier,
        data,
        jv.evaluate(result.classifier, data),
        jv.review(result.classifier, data),
    ):
        assert any(name in text_of(shown._repr_html_()) for name in NAMES)
    assert "32 x 32 (24)" in text_of(jv.inspect(data)._repr_html_())


def test_pictures_are_shown_and_saved_but_replace_nothing(tmp_path):
    plot = jv.plot.samples(DATA, 4, augment={"crop": "random", "mixup": 1.0})
    assert np.asarray(Image.open(io.BytesIO(plot._repr_png_()))).std() > 10
    plot.save(tmp_path / "samples.svg")
    with pytest.raises(jv.InputError, match="already exists"):
        plot.save(tmp_path / "samples.svg")


def test_the_pictures_of_a_vit_hold_its_own_numbers(monkeypatch):
    classifier, drawn = classifier_of("vit_ti16", depth=2, width=12, patch_size=8, registers=2), []
    monkeypatch.setattr(jv.plot, "save_mosaic", lambda target, maps, *_, **__: drawn.append(maps))
    for plot in (
        jv.plot.patches(classifier, IMAGES[0]),
        jv.plot.positions(classifier),
        jv.plot.attention(classifier, IMAGES[0]),
    ):
        plot._repr_png_()
    patches, positions, attention = drawn
    np.testing.assert_allclose(255 * patches[1, 2], IMAGES[0, 8:16, 16:24], atol=1e-3)
    assert positions[1, 2].argmax() == 6 and positions[1, 2, 1, 2] == pytest.approx(1)
    _, sown = classifier.model.apply(classifier.variables, classifier.preprocess(IMAGES[:1]), mutable="attention")
    weights = jax.tree.leaves(sown["attention"]["block1"])[0][0, 2, 0, 3:]
    np.testing.assert_allclose(attention[1, 2].ravel(), weights / weights.max(), rtol=1e-4)


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda: jv.plot.patches(classifier_of("lenet5"), IMAGES[0]), "LeNet has no patches"),
        (lambda: jv.plot.feature_maps(classifier_of("lenet5"), IMAGES[0], "conv_1"), "Did you mean 'conv1'"),
        (lambda: jv.plot.positions(classifier_of("vit_compact", depth=1)), "fixed table"),
        (lambda: jv.plot.attention(classifier_of("vit_compact", depth=1), IMAGES[0], (1,)), "from 0 to 0"),
        (lambda: jv.plot.samples(DATA, augment={"rotat": 5}), "Did you mean 'rotate'"),
        (lambda: jv.evaluate(classifier_of("lenet5"), (IMAGES, ["$A$ \\(b\\)"] * 24)), r"Did you mean '\$a"),
    ],
)
def test_a_mistake_is_named(draw, message):
    with pytest.raises(jv.InputError, match=message):
        draw()
