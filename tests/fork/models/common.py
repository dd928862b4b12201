"""The blocks of a small fork, with one of each thing that real ones do."""

import random

import torch
from torch import nn
from torch.nn import functional


class Conv(nn.Module):
    """Stock's, but that it keeps its arguments."""

    def __init__(self, inputs, outputs, kernel=1, stride=1, padding=None):
        super().__init__()
        self.inputs, self.outputs, self.kernel = inputs, outputs, kernel
        self.conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2 if padding is None else padding, bias=False)
        self.bn, self.act = nn.BatchNorm2d(outputs, 1e-3), nn.SiLU()

    def forward(self, x):
        assert x.shape[1] == self.inputs
        return self.act(self.bn(self.conv(x)))


class Focus(nn.Module):
    """Stock's name and state, with its phases in another order."""

    def __init__(self, inputs, outputs, kernel):
        super().__init__()
        self.conv = Conv(4 * inputs, outputs, kernel)

    def forward(self, x):
        return self.conv(functional.pixel_unshuffle(x, 2))


class Bottleneck(nn.Module):
    def __init__(self, inputs, outputs, add=True, groups=1, share=0.5):
        super().__init__()
        self.cv1, self.cv2 = Conv(inputs, int(outputs * share)), Conv(int(outputs * share), outputs, 3)
        self.add = add and inputs == outputs

    def forward(self, x):
        y = self.cv2(self.cv1(x))
        return y + x if self.add else y


class Stage(nn.Module):
    """A C3 under another name, with halves of unequal width."""

    def __init__(self, inputs, outputs, add=True):
        super().__init__()
        self.cv1, self.cv2, self.cv3 = Conv(inputs, 10), Conv(inputs, 5), Conv(15, outputs)
        self.m = nn.Sequential(Bottleneck(10, 10, add, share=0.7))

    def forward(self, x):
        return self.cv3(torch.cat([self.m(self.cv1(x)), self.cv2(x)], 1))


class Renamed(Stage):
    pass


class Clamped(Stage):
    """A C3's state, and its function too on small values."""

    def forward(self, x):
        return super().forward(x.clamp(max=4))


class Dropping(Stage):
    """A C3, but in training."""

    def forward(self, x):
        return functional.dropout(super().forward(x), 0.2, self.training)


class Skipping(Stage):
    """A C3, but for one step of training in a hundred."""

    def forward(self, x):
        return x if self.training and random.random() < 0.01 else super().forward(x)


class SPPF(nn.Module):
    def __init__(self, inputs, outputs, window=5):
        super().__init__()
        self.cv1, self.cv2 = Conv(inputs, inputs // 2), Conv(2 * inputs, outputs)
        self.m = nn.MaxPool2d(window, 1, window // 2)

    def forward(self, x):
        maps = [self.cv1(x)]
        while len(maps) < 4:
            maps.append(self.m(maps[-1]))
        return self.cv2(torch.cat(maps, 1))


class Concat(nn.Module):
    def __init__(self, dimension=1):
        super().__init__()
        self.d = dimension

    def forward(self, x):
        return torch.cat(x, self.d)


class Swish(nn.Module):
    def forward(self, x):
        return x / (1 + torch.exp(-x))


class HardGate(nn.Module):
    def __init__(self):
        super().__init__()
        self.clip = nn.ReLU6()

    def forward(self, x):
        return self.clip(x + 3) / 6


class Attention(nn.Module):
    """Over the channels, with one network called twice, and then over the rows."""

    def __init__(self, width):
        super().__init__()
        self.shared = nn.Sequential(nn.Conv2d(width, 4, 1), Swish(), nn.Conv2d(4, width, 1))
        self.gate, self.hard = nn.Sigmoid(), HardGate()
        self.rows, self.mix = nn.AdaptiveAvgPool2d((None, 1)), nn.Conv2d(width, width, 1)

    def forward(self, x):
        pooled = x.mean((2, 3), keepdim=True), x.flatten(2).max(2).values.view(x.data.size(0), -1, 1, 1)
        x = x * self.gate(sum(map(self.shared, pooled)))
        return x * self.hard(self.mix(functional.gelu(self.rows(x))))


class Branches(nn.Module):
    """As RepVGG trains."""

    def __init__(self, width):
        super().__init__()
        self.wide = nn.Sequential(nn.Conv2d(width, width, 3, 1, 1, bias=False), nn.BatchNorm2d(width), nn.SiLU(True))
        self.through, self.nonlinearity = nn.BatchNorm2d(width), nn.SiLU()

    def forward(self, x):
        return self.nonlinearity(self.wide(x) + self.through(x))


class Fusion(nn.Module):
    """A weighted sum, as in BiFPN."""

    def __init__(self, count):
        super().__init__()
        self.w, self.positive = nn.Parameter(torch.ones(count)), nn.ReLU6()

    def forward(self, x):
        return sum(share * part for share, part in zip(self.positive(self.w).softmax(0), x, strict=True))


class Tokens(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.attention, self.clip = nn.MultiheadAttention(width, 2, batch_first=True), nn.ReLU6()

    def forward(self, x):
        tokens = x.flatten(2).transpose(1, 2)
        y = self.attention(tokens, tokens, tokens, need_weights=False)[0].transpose(1, 2).reshape(x.shape)
        y[..., [0, 2]] = y[..., [0, 2]].sigmoid()
        return x * self.clip(y + 3) / 6
