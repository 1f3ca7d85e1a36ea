"""Models as people write them for themselves."""

import torch
from einops import rearrange
from einops.layers.torch import Rearrange, Reduce
from torch import nn
from torch.nn import functional as F


class LeNet(nn.Module):
    """For 28 pixels, with a dense third layer, log-probabilities, and layers declared out of order."""

    def __init__(self, classes=10, activation=torch.tanh):
        super().__init__()
        self.out, self.wide, self.narrow = nn.Linear(84, classes), nn.Linear(400, 120), nn.Linear(120, 84)
        self.shapes, self.edges = nn.Conv2d(6, 16, 5), nn.Conv2d(1, 6, 5, padding=2)
        self.activation = activation

    def forward(self, x):
        for conv in (self.edges, self.shapes):
            x = F.max_pool2d(self.activation(conv(x)), 2)
        self.last_map = x
        x = self.activation(self.narrow(self.activation(self.wide(x.view(-1, 400)))))
        return F.log_softmax(self.out(x), dim=1)


def alexnet():
    return nn.Sequential(
        *(nn.Conv2d(3, 4, 11, 4), nn.ReLU(), nn.MaxPool2d(3, 2)),
        *(nn.Conv2d(4, 6, 5, padding=2), nn.ReLU(), nn.MaxPool2d(3, 2)),
        *(nn.Conv2d(6, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 8, 3, padding=1), nn.ReLU()),
        *(nn.Conv2d(8, 6, 3, padding=1), nn.ReLU(), nn.MaxPool2d(3, 2), nn.Flatten()),
        *(nn.Linear(216, 16), nn.ReLU(), nn.Dropout(0.25), nn.Linear(16, 16), nn.ReLU(), nn.Dropout(0.25)),
        *(nn.Linear(16, 10), nn.Softmax(dim=1)),
    )


def vgg(depths=(1, 1, 2, 2, 2), batch_norm=False):
    layers, inputs = [], 3
    for depth, width in zip(depths, (4, 6, 8, 8, 8), strict=True):
        for _ in range(depth):
            layers += [nn.Conv2d(inputs, width, 3, padding=1, bias=not batch_norm)]
            layers += [nn.BatchNorm2d(width) if batch_norm else nn.Identity(), nn.ReLU()]
            inputs = width
        layers.append(nn.MaxPool2d(2))
    dense = [nn.Linear(8 * 49, 16), nn.ReLU(), nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 4)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(7), nn.Flatten(), *dense)


class Embedding(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.projection = nn.Sequential(nn.Conv2d(3, width, 4, 4), Rearrange("b c h w -> b (h w) c"))
        self.cls_token = nn.Parameter(torch.randn(1, 1, width))
        self.positions = nn.Parameter(torch.randn(10, width))

    def forward(self, x):
        return torch.cat([self.cls_token.expand(len(x), -1, -1), self.projection(x)], 1) + self.positions


class SeparateAttention(nn.Module):
    """Unless `fixed`, it divides by the root of the width after the softmax."""

    def __init__(self, width, fixed=False, names=("keys", "queries", "values")):
        super().__init__()
        self.fixed, self.names = fixed, names
        for name in (*names, "projection"):
            self.add_module(name, nn.Linear(width, width))

    def forward(self, x):
        k, q, v = (rearrange(getattr(self, name)(x), "b t (h d) -> b h t d", h=4) for name in self.names)
        scores = q @ k.mT
        weights = (scores / q.shape[-1] ** 0.5).softmax(-1) if self.fixed else scores.softmax(-1) / x.shape[-1] ** 0.5
        return self.projection(rearrange(weights @ v, "b h t d -> b t (h d)"))


class InterleavedAttention(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.qkv, self.mix = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width)

    def forward(self, x):
        q, k, v = rearrange(self.qkv(x), "b t (h d three) -> three b h t d", h=4, three=3)
        return self.mix(rearrange((q @ k.mT / x.shape[-1] ** 0.5).softmax(-1) @ v, "b h t d -> b t (h d)"))


class Residual(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.fn = nn.Sequential(*layers)

    def forward(self, x):
        return x + self.fn(x)


def sequential_vit(attention=SeparateAttention, width=16, gelu="none"):
    def block():
        mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(gelu), nn.Dropout(0), nn.Linear(4 * width, width))
        return nn.Sequential(Residual(nn.LayerNorm(width), attention(width)), Residual(nn.LayerNorm(width), mlp))

    head = nn.Sequential(Reduce("b t c -> b c", "mean"), nn.LayerNorm(width), nn.Linear(width, 5))
    return nn.Sequential(Embedding(width), nn.Sequential(block(), block()), head)


class EncoderViT(nn.Module):
    """Built from PyTorch's own encoder layer."""

    def __init__(self, width=16):
        super().__init__()
        self.classify, self.last, self.embed = nn.Linear(width, 5), nn.LayerNorm(width), Embedding(width)
        options = {"activation": "gelu", "batch_first": True, "norm_first": True}
        self.stack = nn.Sequential(*(nn.TransformerEncoderLayer(width, 2, 24, **options) for _ in range(2)))

    def forward(self, x):
        return self.classify(self.last(self.stack(self.embed(x)))[:, 0])
