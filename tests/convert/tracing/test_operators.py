"""Every operator in the table, against PyTorch: outputs in float32, and outputs and gradients in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.usefixtures("seeded")

from torch import nn  # noqa: E402
from torch.nn import functional as F  # noqa: E402

from jaxvision.convert.live.modules import port_module  # noqa: E402
from jaxvision.convert.tracing.capture import capture  # noqa: E402
from jaxvision.convert.tracing.operators import OPERATORS  # noqa: E402
from jaxvision.convert.tracing.translate import name_of  # noqa: E402

aten = torch.ops.aten
SHAPE = 4, 7, 6
PLACES = torch.tensor([2, 0, 2])


def rows(x):
    return x.flatten(2)


def written(x):
    y, z = x.clone(), torch.zeros(4, 7, 6)
    part = y[:, 1:]
    y[:, 0] = x[:, 3] * 2
    y.permute(0, 2, 3, 1)[:, 2:4] += 1
    part.clamp_(min=0)
    z[1:, ::2].fill_(3)
    y.view(len(y), -1)[:, :5].zero_()
    y[:, PLACES[:2]] = x[:, :2] / 2
    y[y > 1.5] = 1.0
    return y + z * torch.tensor(2.0), part


def unseen(x):
    with torch.no_grad():
        y = x.sin()
    with torch.autocast("cpu", enabled=False):
        return x * y + x.detach()


GROUPS = {
    "unary": lambda x: [
        *(f(x) for f in (torch.neg, torch.abs, torch.atan, torch.erf, torch.exp, torch.expm1, torch.square, torch.sin)),
        *(f(x) for f in (torch.cos, torch.tanh, torch.sign, torch.floor, torch.ceil, torch.trunc, torch.round)),
        *(f(x.abs() + 1) for f in (torch.log, torch.log1p, torch.log2, torch.sqrt, torch.rsqrt, torch.reciprocal)),
        *(x.isnan(), x.relu().abs(), unseen(x)),
    ],
    "activations": lambda x: [
        *(f(4 * x) for f in (F.relu, F.relu6, F.silu, F.mish, F.hardswish, F.selu, F.elu, F.gelu, F.logsigmoid)),
        *(f(4 * x) for f in (F.hardtanh, F.leaky_relu, F.softplus, torch.sigmoid, F.celu, F.softsign, F.hardshrink)),
        *(F.gelu(x, approximate="tanh"), F.prelu(x, torch.arange(4.0) / 5), F.softplus(9 * x, 2, 5), F.glu(x, 1)),
        *(
            nn.ReLU6()(4 * x),
            F.hardsigmoid(4 * x),
            x.clamp(-0.5, 0.5),
            x.clip(max=0),
            x.clamp_min(0.1),
            x.clamp_max(x.mean(1, True)),
        ),
    ],
    "binary": lambda x: [
        *(x.add(x[:, :1], alpha=2), x - x[:, 0, :1, None], 1 - x, x * x[..., :1], x / (x.abs() + 1), 2**x, x**3),
        *(
            x.detach() // 0.7,
            x % 0.7,
            x.div(0.3, rounding_mode="trunc"),
            torch.addcmul(x, x, x, value=2),
            x.atan2(x + 1),
        ),
        *(x.maximum(-x), x.minimum(-x), x.max(2 * x), x.min(2 * x), x.masked_fill(x > 0, 2), x.where(x < 0, 1 / x)),
        *((x > 0) & ~(x >= 1) | (x <= -1), (x == 0).logical_not().logical_and(x != 1).logical_or(x < 0).float()),
        *((x > 0).type_as(x).long(), (x > 0).bitwise_and(x < 1).bitwise_or(x < -1), aten._to_copy(x)),
    ],
    "made": lambda x: [
        *(x + f(x) for f in (torch.zeros_like, torch.ones_like, lambda x: torch.full_like(x, 3))),
        *(x + f(x.shape) for f in (x.new_zeros, x.new_ones, torch.zeros, torch.ones)),
        *(x + x.new_full((6,), 2), x + torch.full(x.shape, 2.0), torch.empty_like(x).copy_(x[:, :1])),
        *(x.new_empty(x.shape).fill_(1) * x, torch.empty(x.shape).fill_(x.mean()), x[torch.arange(len(x)), 0]),
    ],
    "shapes": lambda x: [
        *(x.flatten(1), rows(x).mT.unflatten(2, (2, 2)), x.reshape(-1, 2, 2, 42).transpose(1, 2).reshape_as(x)),
        *(x[:, :1].squeeze(1).unsqueeze(-1), x.swapaxes(1, 3).contiguous().view(len(x), -1), x[:, 0, 0].t()),
        *(x[:, :1].expand_as(x).view_as(x), x[:, :1].expand(-1, 3, -1, -1), x[..., :1].broadcast_to(x.shape)),
        *(torch.cat([x, x], 2), torch.concat([x, x]), torch.concatenate([x, x], -1), torch.stack([x, -x], 2)),
        *(*x.split([1, 3], 1), *x.split(4, 2), *x.chunk(2, 3), *x.unbind(1), torch.cat([x, -x]).chunk(2)[1]),
        *(x.roll((1, -2), (2, 3)), x.roll(1), x.flip(1, 3), x.repeat(1, 2, 1, 3), x.tile(2), x.tril(1), x.triu()),
        *(x.repeat_interleave(2, 1), F.pixel_shuffle(x, 2), F.channel_shuffle(x, 2), x.movedim(1, -1), x[...]),
        *(F.pad(x, (1, -2, 0, 2), value=3), aten.constant_pad_nd(x, (1, 0)), aten._unsafe_view(x, (-1, 4, 7, 6))),
        *(F.pad(x, (1, 2, 2, 0), mode) for mode in ("reflect", "replicate", "circular")),
    ],
    "indexing": lambda x: [
        *(x[:, 1:3, ::2, -1], x[:, PLACES], x[:, :, PLACES, PLACES], x.index_select(2, PLACES), x.unfold(2, 3, 2)),
        *(x.gather(1, x.argmax(1, True)), F.one_hot(x.argmin(1), 4), F.embedding(x.argmax(1), torch.eye(4))),
        *(x.slice_scatter(x[:, :2], 1, 2), x.select_scatter(x[:, 0], 1, 3), aten._unsafe_index(x, [None, PLACES])),
        *(F.unfold(x, 3, padding=1), *written(x)),
        F.fold(F.unfold(x, 3, padding=1, stride=2), (7, 6), 3, padding=1, stride=2),
    ],
    "reductions": lambda x: [
        *(x.mean((2, 3)), x.sum(1, True), x.prod(1), x.amax((1, 3)), x.amin(2), x.max() * x, x.min() * x, x.cumsum(2)),
        *(*x.relu().max(1), *x.min(2, True), x.var(1), x.relu().std(1, False), x.std() * x, x.norm(1, 2)),
        *(F.normalize(x.relu()), x.softmax(1), x.log_softmax(-1), (x > 0).any(1), (x > 0).all(2), x.logsumexp(1)),
        *(aten._softmax(x, 2, False), aten._log_softmax(x, 2, False), x @ x.mT, rows(x).bmm(rows(x).mT)),
        *(x[:, 0, 0].mm(torch.eye(6)), torch.addmm(torch.ones(6), x[:, 0, 0], torch.eye(6))),
        *(torch.baddbmm(x[:, 0, :, :1], x[:, 1], x[:, 2].mT), torch.einsum("bchw,bdhw->bcd", x, x)),
    ],
    "pools": lambda x: [
        *(F.max_pool2d(x, 3, 2, 1, ceil_mode=True), F.max_pool2d(x, (2, 3), (1, 2)), F.max_pool1d(rows(x), 3, 2)),
        *(F.avg_pool2d(x, 3, 2, 1, True), F.avg_pool2d(x, 3, 1, 1, count_include_pad=False), F.avg_pool2d(x, 2)),
        *(F.avg_pool1d(rows(x), 4), F.adaptive_avg_pool2d(x, (3, 4)), F.adaptive_avg_pool1d(rows(x), 1)),
        *(aten._adaptive_avg_pool2d(x, (2, 2)), F.adaptive_max_pool2d(x, (1, 2)), F.local_response_norm(x, 3, 1)),
        *(F.interpolate(x, (9, 4), mode=mode) for mode in ("nearest", "nearest-exact", "bilinear", "bicubic")),
        *(F.interpolate(x, scale_factor=1.7, mode=mode) for mode in ("nearest", "bilinear", "bicubic")),
        *(F.interpolate(x, 9, mode=mode, align_corners=True) for mode in ("bilinear", "bicubic")),
        *(F.interpolate(x, (3, 8), mode=mode, antialias=True) for mode in ("bilinear", "bicubic")),
    ],
    "attention": lambda x: [
        F.scaled_dot_product_attention(x, x[:, :, :5], x[:, :, :5, :3], scale=0.7),
        F.scaled_dot_product_attention(x, x, x, is_causal=True),
        F.scaled_dot_product_attention(x, x, x, x[..., :1].mT),
        F.scaled_dot_product_attention(x, x[:, :2], x[:, :2], enable_gqa=True),
        F.scaled_dot_product_attention(rows(x), rows(x), rows(x)),
    ],
}


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Weighted(nn.Module):
    def __init__(self):
        super().__init__()
        self.maps = nn.ModuleList(
            [
                *(nn.Conv2d(4, 8, 3, 2, 1, groups=4), nn.Conv2d(4, 6, (1, 3), (2, 1), groups=2), nn.Linear(6, 3)),
                *(
                    nn.Conv2d(4, 4, 2, padding="same"),
                    nn.Conv2d(4, 4, 3, padding=2, dilation=2, padding_mode="reflect"),
                ),
                *(nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups=2), nn.ConvTranspose2d(4, 3, 2, 2), nn.GroupNorm(2, 4)),
                *(nn.BatchNorm2d(4, affine=False), nn.BatchNorm2d(4, track_running_stats=False), nn.RMSNorm(6, 1e-6)),
                *(nn.InstanceNorm2d(4, affine=True), nn.LayerNorm((7, 6)), nn.LayerNorm(6, bias=False), nn.PReLU()),
                *(nn.Dropout(0.3), nn.Dropout2d(0.2), nn.utils.parametrizations.weight_norm(nn.Conv2d(4, 2, 1))),
            ]
        )
        self.lines = nn.ModuleList([nn.Conv1d(4, 2, 3, 2, 1), nn.BatchNorm1d(4, momentum=0.3)])
        self.attention = nn.MultiheadAttention(42, 2, dropout=0.1, batch_first=True)

    def forward(self, x):
        outputs = [layer(x) for layer in self.maps] + [layer(rows(x)) for layer in self.lines]
        outputs += [self.attention(rows(x), rows(x), rows(x), need_weights=need)[0] for need in (False, True)]
        if not self.training:
            return outputs, x
        noises = [
            torch.rand_like(x),
            torch.randn_like(x),
            torch.rand(x.shape),
            torch.randn(6),
            x.detach().bernoulli(0.3),
        ]
        noises += [x.new_empty(len(x), 1, 1, 1).bernoulli_(0.8).div_(0.8), torch.empty(6).uniform_(2, 3)]
        return outputs, [x * noise for noise in (*noises, torch.empty(6).normal_(1, 2))]


def build(name):
    return Weighted() if name == "weighted" else Function(GROUPS[name])


def assert_ported(module, shape=SHAPE):
    port = port_module(module, torch.zeros(0, *shape))
    assert port.model.program.untrainable == ""
    assert port.findings["own"].error < 1e-5 and port.findings["training"].error < 1e-9
    return port


@pytest.mark.parametrize("name", [*GROUPS, "weighted"])
def test_operators_match_and_go_to_onnx(name):
    port = assert_ported(build(name))
    onnxruntime = pytest.importorskip("onnxruntime")
    from jaxvision.onnx_file.translate import to_onnx

    def joined(images):
        outputs = port.model.clone(fast=False).apply(port.variables, images)
        return jnp.concatenate([y.astype(float).ravel() for y in jax.tree.leaves(outputs)])

    images = np.random.default_rng(0).normal(size=(3, *port.model.input_shape)).astype(np.float32)
    session = onnxruntime.InferenceSession(to_onnx(joined, images.shape[1:], np.float32).SerializeToString())
    np.testing.assert_allclose(session.run(None, {"images": images})[0], jax.jit(joined)(images), 1e-5, 1e-5)


def test_every_operator_in_the_table_is_tried():
    graphs = [capture(build(name), SHAPE, lambda x: x, training=True).root for name in (*GROUPS, "weighted")]
    nodes = [node for root in graphs for part in root.modules() for node in getattr(part, "graph", root.graph).nodes]
    seen = {name_of(node) + end for node in nodes for end in ("", f".{getattr(node.target, '_overloadname', '')}")}
    assert OPERATORS.keys() - seen == set()


MOVES = {
    "permute": lambda x, n: x.permute(0, *[1 + (n + i * (-1) ** n) % (x.ndim - 1) for i in range(x.ndim - 1)]),
    "merge": lambda x, n: x.flatten(k := 1 + n % (x.ndim - 2), k + 1) if x.ndim > 2 else x,
    "halve": lambda x, n: x.unflatten(k, (2, -1)) if x.shape[k := 1 + n % (x.ndim - 1)] % 2 == 0 else x,
    "widen": lambda x, n: x.unsqueeze(1 + n % x.ndim),
    "centre": lambda x, n: x - x.mean(1 + n % (x.ndim - 1), keepdim=True) / 2,
    "ramp": lambda x, n: x * torch.linspace(1, 2, x.shape[-1]),
    "join": lambda x, n: torch.cat([x, x.sin()], 1 + n % (x.ndim - 1)),
    "pick": lambda x, n: x.select(1 + n % (x.ndim - 1), -1) if x.ndim > 2 else x,
    "pair": lambda x, n: torch.stack([x, x.cos()], 1 + n % x.ndim),
}


@settings(max_examples=12)
@given(st.lists(st.tuples(st.sampled_from(list(MOVES)), st.integers(0, 5)), min_size=4, max_size=9))
def test_any_chain_of_layout_changes_is_followed(moves):
    def chain(x):
        for name, number in moves:
            x = MOVES[name](x, number)
        return x

    assert_ported(Function(chain), (4, 3, 6))
