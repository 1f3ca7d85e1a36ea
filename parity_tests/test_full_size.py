"""One flagship of each architecture at full size, in float32, on the path that users run."""

import numpy as np
import pytest

import jaxvision as jv
from jaxvision.convert.state_dicts import to_state_dict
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
    assert differing(to_state_dict(model, variables), module) == []


def test_every_family_has_a_flagship():
    assert {type(MODELS[name]) for name in FLAGSHIPS} == set(map(type, MODELS.values()))


def differing(state, module):
    """The keys whose bytes are not the module's."""
    assert state.keys() == module.state_dict().keys()
    return [key for key, x in module.state_dict().items() if np.asarray(state[key]).tobytes() != x.numpy().tobytes()]


def test_one_bit_of_one_weight_shows_in_the_round_trip():
    module, variables = random_twin(MODELS["lenet5"])
    kernel = variables["params"]["fc1"]["kernel"]
    kernel[3, 4] = np.nextafter(kernel[3, 4], np.float32(9))
    assert differing(to_state_dict(MODELS["lenet5"], variables), module) == ["fc1.weight"]
