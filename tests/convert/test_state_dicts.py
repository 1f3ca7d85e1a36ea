import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from safetensors.numpy import load_file

import jaxvision as jv
from jaxvision.convert.families import converter_of
from jaxvision.convert.readers.checkpoints import clean_keys
from jaxvision.convert.recognise import match, settle
from jaxvision.convert.state_dicts import to_state_dict, to_variables
from jaxvision.store.tensors import on_device, owned, write_safetensors
from tests.convert.samples import NARROW, identical, narrow, random_state


@pytest.mark.parametrize("name", NARROW)
def test_a_round_trip_keeps_every_bit_and_shares_no_memory(name):
    model = narrow(name)
    state = {key: value.astype(np.float64) for key, value in random_state(model).items()}
    variables = to_variables(model, state)
    back = {key: value for key, value in to_state_dict(model, variables).items() if "num_batches" not in key}
    assert identical(back, state)
    for value in (*state.values(), *back.values()):
        value += 1
    assert np.abs(variables["params"]["head"]["bias"]).max() < 0.5


def test_parameters_alone_convert_as_gradients_do():
    model = narrow("resnet50")
    gradients = {key: value for key, value in random_state(model).items() if "running" not in key}
    assert identical(to_state_dict(model, to_variables(model, gradients)), gradients)


@given(arrays(np.int16, array_shapes(min_dims=0, max_dims=2, max_side=150)))
def test_views_survive_copying_and_saving(tmp_path_factory, array):
    path = tmp_path_factory.getbasetemp() / "view.safetensors"
    write_safetensors(path, {"view": array.T})
    assert identical([owned(array.T), load_file(path)["view"]], [array.T] * 2)


def test_a_device_copy_is_its_own_even_when_the_source_is_aligned():
    buffer = np.zeros(2048, np.float32)
    source = buffer[-buffer.ctypes.data % 64 // 4 :][:1024]
    copy = on_device(source)
    source += 1
    assert not copy.any()


def test_wrapper_segments_go_at_any_depth_but_never_merge_two_tensors():
    assert clean_keys({"module._orig_mod.fc.weight": 1, "a.module.b": 2, "module_x.b": 3}) == {
        "fc.weight": 1,
        "a.b": 2,
        "module_x.b": 3,
    }
    with pytest.raises(jv.InputError, match="would both be"):
        clean_keys({"module.fc.weight": 1, "fc.weight": 2})


@pytest.mark.parametrize("name", ["vgg11_bn", "vit_b16"])
def test_timm_tables_run_both_ways(name):
    model = narrow(name)
    state = random_state(model)
    theirs = converter_of(model).timm_state(state, model)
    back = match(theirs, name, NARROW[name]).state
    assert theirs.keys() != state.keys()
    assert identical(back, state)


@pytest.mark.parametrize("name", NARROW)
@given(data=st.data())
def test_a_damaged_state_dict_is_refused_or_converts_whole(name, data):
    state = random_state(narrow(name))
    key = data.draw(st.sampled_from(sorted(state)))
    damage = data.draw(st.sampled_from(["drop", "reshape", "add", "integers"]))
    odd = np.ones(data.draw(array_shapes(min_dims=0, max_dims=5, min_side=0, max_side=5)), np.float32)
    if damage == "drop":
        del state[key]
    elif damage == "add":
        state[data.draw(st.sampled_from(["gamma", "extra.weight", key + "_2", "x." + key]))] = odd
    else:
        state[key] = odd if damage == "reshape" else state[key].astype(np.int8)
    try:
        weights = settle(match(state, name, NARROW[name]), name, NARROW[name])
    except jv.InputError:
        return
    assert damage == "reshape"
    assert identical({k: v for k, v in to_state_dict(weights.model, weights.variables).items() if k in state}, state)
