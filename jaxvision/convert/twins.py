"""A hand-written model's twin in `torch_ref`."""

import torch

import torch_ref
from jaxvision.convert.state_dicts import to_state_dict
from jaxvision.models import Network, describe
from jaxvision.models.stages import Variables
from jaxvision.store.tensors import widened


def to_twin(model: Network, variables: Variables) -> torch.nn.Module:
    """In evaluation mode and on the CPU, with the same weights."""
    state = to_state_dict(model, variables)
    name, options = describe(model)
    with torch.device("meta"):  # no random weights are made only to be replaced
        module = torch_ref.create_model(name, **options)
    module.load_state_dict({key: torch.from_numpy(widened(value)) for key, value in state.items()}, assign=True)
    return module.eval()
