"""What a captured forward pass shows of a hand-written family's options."""

import operator
from collections.abc import Mapping

import torch

from jaxvision.convert.converter import Call, Converter, Trace
from jaxvision.convert.tracing.capture import Capture
from jaxvision.convert.tracing.translate import by_schema, examples_of, name_of
from jaxvision.errors import InputError

# Any other operator may equal ours on small activations, as ReLU6 does, so no test on a few images could be trusted.
_OURS = (
    "conv2d linear batch_norm layer_norm relu gelu tanh max_pool2d avg_pool2d avg_pool3d adaptive_avg_pool2d dropout "
    "scaled_dot_product_attention softmax log_softmax matmul bmm baddbmm einsum add mul div pow mean sum pad cat "
    "view reshape flatten unflatten squeeze unsqueeze permute transpose mT t expand repeat contiguous clone alias to "
    "select slice split split_with_sizes chunk unbind lift_fresh_copy detach "
    "_assert_tensor_metadata _upsample_bicubic2d_aa upsample_bicubic2d"
)


def calls_of(capture: Capture, tensors: Mapping[str, torch.Tensor]) -> Trace:
    """`tensors` is the module's state dict."""
    keys, trace = {id(tensor): key for key, tensor in tensors.items()}, Trace()
    fed = set(capture.graph.find_nodes(op="placeholder"))  # the other nodes make constants, such as masks
    for node in capture.graph.nodes:
        if node.op != "call_function" or fed.isdisjoint(node.all_input_nodes) or name_of(node).startswith("new_"):
            continue
        fed.add(node)
        if node.target is operator.getitem:
            continue
        read = (capture.inputs[x.name][1] for x in node.all_input_nodes if x.name in capture.inputs)
        trace.used |= {keys[id(tensor)]: None for tensor in read if id(tensor) in keys}
        first, *rest = by_schema(node.target, *examples_of(node)) if hasattr(node.target, "_schema") else [None]
        trace.calls.append(Call(name_of(node) or str(node.target), tuple(getattr(first, "shape", ())), tuple(rest)))
    return trace


def refuse_foreign(trace: Trace, converter: Converter) -> None:
    """Refuses by name what the family does not do."""
    found = [call.name for call in trace.calls if call.name not in f"{_OURS} {converter.operators}".split()]
    found = [] if found == ["sigmoid"] and trace.of("sigmoid")[0].shape[1:] in ((), (1,)) else found
    found += ["the tanh form of GELU" for call in trace.of("gelu") if call.get(1) != "none"]
    eps = converter.observe(trace).get("eps", 1e-5) if trace.of("batch_norm") else None
    found += [f"BatchNorm with eps={call.get(7)}" for call in trace.of("batch_norm") if call.get(7) != eps]
    if len(epsilons := {call.get(4) for call in trace.of("layer_norm")}) > 1:
        found.append(f"several LayerNorm epsilons, {sorted(epsilons)}")
    if found:
        raise InputError(f"Its forward pass uses {found[0]}, which that model does not.")
