"""One flagship of each architecture at full size, in float32, on the path that users run."""

import numpy as np
import pytest

import jaxvision as jv
from jaxvision.convert.tables import to_state_dict
from jaxvision.models import MODELS
from jaxvision.parity.twins import random_images, random_twin
from parity_tests.members import FLAGSHIPS


@pytest.mark.parametrize("name", FLAGSHIPS)
def test_stages_logits_and_weights(name, measured):
    model = jv.create_model(name)
    module, variables = random_twin(model)
    report = jv.compare(module, model, variables, random_images(model), float64=False)
    assert report.ok, report
    assert report.variation > 0.01
    assert measured(f"float32, {name}, worst stage", report.worst("float32")) < 1e-4
    measured(f"float32, {name}, logits", report.stages[-1].float32)

    returned = to_state_dict(model, variables)
    assert returned.keys() == module.state_dict().keys()
    assert all(np.array_equal(returned[key], tensor.numpy()) for key, tensor in module.state_dict().items())


def test_every_family_has_a_flagship():
    assert {type(MODELS[name]) for name in FLAGSHIPS} == set(map(type, MODELS.values()))
