"""Writes a classifier's weights into an instance of the user's own class."""

import jax
import numpy as np
import torch

from jaxvision.classifier import Classifier
from jaxvision.convert.closeness import relative_error
from jaxvision.convert.families import converter_of
from jaxvision.convert.live.calls import calls_of
from jaxvision.convert.live.family import state_of
from jaxvision.convert.readers.checkpoints import clean_keys
from jaxvision.convert.recognise import conventions_in, match
from jaxvision.convert.state_dicts import to_state_dict
from jaxvision.convert.tracing.capture import afresh
from jaxvision.convert.tracing.porting import capture_evaluation
from jaxvision.convert.tracing.probe import Probe, as_returned, private_copy, probe_for, unwrapped
from jaxvision.convert.tracing.verify import TOLERANCE, reference
from jaxvision.errors import InputError
from jaxvision.models import describe
from jaxvision.ported.model import Ported
from jaxvision.store.tensors import State, widened


@torch.inference_mode(False)
def write_into(classifier: Classifier, module: torch.nn.Module) -> None:
    """`module` changes only after a copy of it, with these weights, has computed what the classifier does."""
    model, state = classifier.model, clean_keys(to_state_dict(classifier.model, classifier.variables))
    height, width, channels = model.input_shape
    blank = torch.zeros(0, channels, height, width)
    probe = probe_for(private_copy(module).float(), blank, None, is_classifier=bool(model.num_classes))
    targets = state_of(unwrapped(module))
    if not isinstance(model, Ported) and state.keys() != targets.keys():
        state = _under_their_keys(probe, classifier, state)
    values = {key: torch.from_numpy(widened(value)) for key, value in state.items()}
    for key, value in values.items():
        if key not in targets or targets[key].shape != value.shape:
            found = f"has the shape {list(targets[key].shape)}" if key in targets else "is missing"
            raise InputError(
                f"Its {key} {found}, and the trained one is {list(value.shape)}. Build the module as the one that was "
                f"ported, with a head for {model.num_classes} classes."
            )
        if not torch.equal(value.to(targets[key].dtype).to(value.dtype), value) and value.isfinite().all():
            raise InputError(f"Its {key} is {targets[key].dtype}, which would round the weights. Call .float() on it.")
    _load(state_of(probe.module), values)
    _verify(probe, classifier)
    _load(targets, values)
    modes = [(part, part.training) for part in module.modules()]
    afresh(module)
    for part, training in modes:
        part.training = training


def _load(targets: dict[str, torch.Tensor], values: dict[str, torch.Tensor]) -> None:
    with torch.no_grad():
        for key, value in values.items():
            targets[key].copy_(value)


def _under_their_keys(probe: Probe, classifier: Classifier, state: State) -> State:
    """Converts the module with each number replaced by its place, which shows where each of ours came from."""
    model, tensors = classifier.model, state_of(probe.module)
    trace = calls_of(capture_evaluation(probe), tensors)
    ends = np.cumsum([0, *(tensors[key].numel() for key in trace.used)])
    spans = {key: slice(start + 1, end + 1) for key, start, end in zip(trace.used, ends, ends[1:], strict=False)}
    places = {key: np.arange(s.start, s.stop, dtype=float).reshape(tensors[key].shape) for key, s in spans.items()}
    found = match(places, None, describe(model)[1], trace)
    numbers = np.zeros(ends[-1] + 1, np.result_type(*(widened(x) for x in state.values() if x.ndim)))
    for key, place in converter_of(model).standardise(found.state, model, conventions_in(found.implied)).items():
        if key not in state or state[key].size != place.size:
            raise InputError(f"Its layers are not those of this classifier, at {key}. Build it with the same classes.")
        numbers[place.astype(int).ravel()] = state[key].ravel()
    return {key: numbers[span].reshape(tensors[key].shape) for key, span in spans.items()}


def _verify(probe: Probe, classifier: Classifier) -> None:
    theirs = reference(probe, probe.images)
    ours = [np.asarray(x, float) for x in jax.tree.leaves(classifier(probe.images.permute(0, 2, 3, 1).numpy()))]
    if probe.is_classifier:
        error = min(relative_error(form, theirs[0]) for form in as_returned(torch.from_numpy(ours[0])))
    else:
        error = max(map(relative_error, ours, theirs)) if len(ours) == len(theirs) else np.inf
    if not error <= TOLERANCE:
        raise InputError(
            f"With these weights its output differs from the classifier's by {error:.1e}, so it computes something "
            "else, and was left as it is. Build it as the module that was ported."
        )
