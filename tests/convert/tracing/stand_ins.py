"""Small models with the traits of definitions that people copy."""

import torch
import torchvision
from einops import rearrange, repeat
from einops.layers.torch import Rearrange
from torch import nn
from torch.nn import functional as F


class Digits(nn.Module):
    """Unpadded convolutions, functional pooling, dropout and log-probabilities."""

    def __init__(self, classes=10):
        super().__init__()
        self.first, self.second = nn.Conv2d(1, 4, 3), nn.Conv2d(4, 6, 3)
        self.thin, self.hidden, self.out = nn.Dropout2d(0.25), nn.Linear(864, 16), nn.Linear(16, classes)

    def forward(self, x):
        x = F.max_pool2d(F.relu(self.second(F.relu(self.first(x)))), 2)
        x = F.relu(self.hidden(self.thin(x).flatten(1)))
        return F.log_softmax(self.out(F.dropout(x, 0.5, self.training)), 1)


class Unit(nn.Module):
    """With `free`, its shortcut slices and pads with zeros."""

    def __init__(self, inputs, outputs, free):
        super().__init__()
        self.grow, self.free = outputs - inputs, free
        self.a, self.a_norm = nn.Conv2d(inputs, outputs, 3, 1 + bool(self.grow), 1, bias=False), nn.BatchNorm2d(outputs)
        self.b, self.b_norm = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False), nn.BatchNorm2d(outputs)
        projected = [nn.Conv2d(inputs, outputs, 1, 2, bias=False), nn.BatchNorm2d(outputs)]
        self.skip = nn.Sequential(*projected if self.grow and not free else [])

    def forward(self, x):
        out = self.b_norm(self.b(F.relu(self.a_norm(self.a(x)))))
        if self.grow and self.free:
            x = F.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, self.grow // 2, self.grow // 2))
        out += self.skip(x)
        return F.relu(out)


class SmallResNet(nn.Module):
    """A 3x3 stem, three stages, and a pool with a fixed window."""

    def __init__(self, free=False, classes=5):
        super().__init__()
        self.stem, self.norm = nn.Conv2d(3, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4)
        self.low = nn.Sequential(*(Unit(4, 4, free) for _ in range(2)))
        self.middle, self.high, self.linear = Unit(4, 8, free), Unit(8, 16, free), nn.Linear(16, classes)

    def forward(self, x):
        x = self.high(self.middle(self.low(F.relu(self.norm(self.stem(x))))))
        return self.linear(F.avg_pool2d(x, 4).view(x.size(0), -1))


def small_vgg(deep_head):
    """No adaptive pool."""
    layers = []
    for inputs, outputs in (3, 4), (4, 8), (8, 8):
        layers += [nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(True), nn.MaxPool2d(2)]
    hidden = [nn.Linear(32, 32), nn.ReLU(True), nn.Dropout()] if deep_head else []
    return nn.Sequential(
        nn.Sequential(*layers, nn.AvgPool2d(1, 1)), nn.Flatten(), nn.Sequential(*hidden, nn.Linear(32, 5))
    )


class Mixing(nn.Module):
    def __init__(self, width, inner):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(width), nn.Linear(width, 3 * inner, False), nn.Linear(inner, width)

    def forward(self, x):
        q, k, v = (rearrange(part, "b n (h d) -> b h n d", h=2) for part in self.qkv(self.norm(x)).chunk(3, -1))
        weights = torch.softmax(q @ k.transpose(-1, -2) * q.shape[-1] ** -0.5, -1)
        return self.out(rearrange(weights @ v, "b h n d -> b n (h d)"))


class EinopsViT(nn.Module):
    """No convolution, an inner width of its own, and positions in a plain attribute."""

    def __init__(self):
        super().__init__()
        cut = Rearrange("b c (h i) (w j) -> b (h w) (i j c)", i=4, j=4)
        self.patches = nn.Sequential(cut, nn.LayerNorm(48), nn.Linear(48, 16))
        self.token, self.positions = nn.Parameter(torch.randn(1, 1, 16)), torch.randn(17, 16)
        self.layers = nn.ModuleList(
            nn.ModuleList([Mixing(16, 24), nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 16), nn.GELU())])
            for _ in range(2)
        )
        self.head = nn.Linear(16, 5)

    def forward(self, images):
        x = torch.cat([repeat(self.token, "1 1 d -> b 1 d", b=len(images)), self.patches(images)], 1)
        x += self.positions.to(images.device, dtype=x.dtype)
        for attention, feed in self.layers:
            x = attention(x) + x
            x = feed(x) + x
        return self.head(x[:, 0])


def _resnet():
    return torchvision.models.ResNet(torchvision.models.resnet.BasicBlock, (1, 1, 1, 1), 5)


def beheaded():
    return nn.Sequential(nn.Sequential(*list(_resnet().children())[:-1]), nn.Flatten(), nn.Linear(512, 3, bias=False))


class Tutorial(nn.Module):
    """Normalisation inside, a head of several layers, and an auxiliary head in training."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.tensor([0.4, 0.5, 0.6]).view(1, 3, 1, 1))
        self.body = nn.Sequential(nn.Conv2d(3, 8, 3, 2), nn.BatchNorm2d(8, 1e-3, 0.01), nn.SiLU())
        self.aux = nn.Linear(8, 5)
        self.fc = nn.Sequential(nn.Dropout(0.2), nn.Linear(8, 6), nn.ReLU(), nn.Linear(6, 5))

    def forward(self, x):
        x = self.body((x - self.mean) / torch.tensor([0.2, 0.3, 0.4])[:, None, None]).mean((2, 3))
        return (self.fc(x), self.aux(x)) if self.training else self.fc(x)


class Double(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = nn.Conv2d(outputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs)

    def forward(self, x):
        x = F.relu(self.bn1(self.conv1(x)))
        return F.relu(self.bn2(self.conv2(x)))


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down1, self.down2, self.bottom = Double(3, 4), Double(4, 8), Double(8, 16)
        self.grow, self.up2, self.up1 = nn.ConvTranspose2d(16, 8, 2, 2), Double(16, 8), Double(12, 4)
        self.out = nn.Conv2d(4, 2, 1)

    def forward(self, x):
        fine = self.down1(x)
        coarse = self.down2(F.max_pool2d(fine, 2))
        code = self.bottom(F.max_pool2d(coarse, 2))
        x = self.up2(torch.cat([self.grow(code), coarse], 1))
        x = F.interpolate(x, scale_factor=2, mode="bilinear", align_corners=True)
        x = self.up1(torch.cat([x, fine], 1))
        return {"mask": self.out(x), "extras": (code.mean((2, 3)), None)}


class Around(nn.Module):
    """A function between a convolution and a head. It is given this module, and the maps."""

    def __init__(self, function, **parts):
        super().__init__()
        self.conv, self.function, self.fc = nn.Conv2d(3, 4, 3, padding=1), function, nn.Linear(4, 3)
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.fc(self.function(self, self.conv(x)).mean((2, 3)))


CLASSIFIERS = {
    "digits": (Digits, (1, 28, 28)),
    "resnet": (SmallResNet, (3, 16, 16)),
    "padded resnet": (lambda: SmallResNet(free=True), (3, 16, 16)),
    "vgg": (lambda: small_vgg(False), (3, 16, 16)),
    "vgg with a deep head": (lambda: small_vgg(True), (3, 16, 16)),
    "einops vit": (EinopsViT, (3, 16, 16)),
    "beheaded": (beheaded, (3, 40, 40)),
    "tutorial": (Tutorial, (3, 9, 9)),
}
