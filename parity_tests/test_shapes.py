"""Every name has the same options, stages, shapes and counts on both sides. No weights are allocated."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import torch_ref
from jaxvision.convert.state_dicts import torch_shapes
from jaxvision.models import MODELS, describe
from jaxvision.summary import summarize


def test_the_tables_hold_the_same_names():
    assert list(torch_ref.MODELS) == list(MODELS)


@pytest.mark.parametrize("name", MODELS)
def test_options_stages_counts_and_flops(name):
    grid = getattr(MODELS[name], "position_grid", None)  # PyTorch counts nothing for resampling it
    options = {"image_size": grid * MODELS[name].patch_size} if grid else {}
    model = MODELS[name].clone(**options)
    with torch.device("meta"), FlopCounterMode(display=False) as counter:
        module = torch_ref.create_model(name, **options).eval()
        stages = module.stages(torch.empty(1, model.in_channels, model.image_size, model.image_size))
    summary = summarize(model)

    assert module.options == describe(model)[1]
    shapes = [(stage, tuple((x.permute(0, 2, 3, 1) if x.ndim == 4 else x).shape[1:])) for stage, x in stages]
    assert shapes == [(layer.name, layer.shape) for layer in summary.layers]
    assert sum(weights.numel() for weights in module.parameters()) == summary.parameters
    assert {key: tuple(x.shape) for key, x in module.state_dict().items() if x.ndim} == torch_shapes(model)
    assert counter.get_total_flops() == summary.flops
