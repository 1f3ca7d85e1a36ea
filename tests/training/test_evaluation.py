"""Scores against scikit-learn's, and which images get scored."""

import json
from dataclasses import replace

import numpy as np
import pytest
from sklearn import metrics

import jaxvision as jv
from jaxvision.training import evaluation

NAMES = list("abcdefg")


@pytest.fixture(scope="module")
def classifier(linear):
    kernel = np.random.default_rng(0).normal(size=(36, 7)).astype(np.float32)
    variables = {"params": {"Dense_0": {"kernel": kernel, "bias": np.zeros(7, np.float32)}}}
    return jv.Classifier(linear(7), variables, jv.Preprocess(6, (0.5,), (0.5,)), NAMES)


@pytest.mark.parametrize("count", [1, 16, 37])
def test_every_example_counts_once(classifier, blobs, monkeypatch, count):
    monkeypatch.setattr(evaluation, "inference_batch_size", lambda *_: 8)
    images, labels = blobs(count, classes=5)
    scores = jv.evaluate(classifier, {"test": (images, [NAMES[n] for n in labels])}).to_json()
    logits = (images.reshape(count, -1) / 127.5 - 1) @ classifier.variables["params"]["Dense_0"]["kernel"]
    probabilities, predictions = np.exp(logits) / np.exp(logits).sum(1, keepdims=True), logits.argmax(1)
    assert scores["examples"] == count and scores["accuracy"] == metrics.accuracy_score(labels, predictions)
    assert scores["loss"] == pytest.approx(metrics.log_loss(labels, probabilities, labels=range(7)), rel=1e-5)
    assert scores["top5_accuracy"] == metrics.top_k_accuracy_score(labels, logits, k=5, labels=range(7))
    expected = metrics.precision_recall_fscore_support(labels, predictions, average=None, zero_division=0)
    ours = [[row[name] for row in scores["classes"]] for name in ("precision", "recall", "f1", "examples")]
    np.testing.assert_allclose(ours, expected)
    assert json.loads(json.dumps(scores)) == scores


def test_labels_are_matched_by_name_and_nothing_is_guessed(classifier, blobs):
    data = {"val": (blobs(4)[0], ["g", "c", "g", "c"])}
    assert jv.evaluate(classifier, data).labels.tolist() == [6, 2, 6, 2]
    with pytest.raises(jv.InputError, match="have no names"):
        jv.evaluate(replace(classifier, class_names=None), data)
    with pytest.raises(jv.InputError, match="how their images were preprocessed"):
        jv.evaluate(replace(classifier, preprocess=None), data)
    with pytest.raises(jv.InputError, match="no 'test' images"):
        jv.evaluate(classifier, data, "test")


def test_damaged_weights_get_no_score(classifier, blobs):
    params = {"Dense_0": {"kernel": np.full((36, 7), np.nan, np.float32), "bias": np.zeros(7, np.float32)}}
    with pytest.raises(jv.InputError, match="not finite"):
        jv.evaluate(replace(classifier, variables={"params": params}), (blobs(4)[0], list("abab")))


def test_training_images_are_never_scored_unasked(fit, linear, blobs, tmp_path):
    data = blobs(92)
    result = fit(images=data, val_fraction=0.3)
    result.classifier.save(tmp_path / "copy")
    for classifier in result.classifier, jv.load(tmp_path / "copy", model=linear()):
        for source in data, jv.open_dataset(data):
            assert jv.evaluate(classifier, source).to_json() == result.scores
    assert result.scores["examples"] == 27 and jv.evaluate(result.classifier, data, "train").examples == 65
    assert jv.evaluate(result.classifier, blobs(20, seed=9)).examples == 20
    with pytest.raises(jv.InputError, match="trained on every image"):
        jv.evaluate(fit("all", images=fit.data["train"], val_fraction=0).classifier, fit.data["train"])
