"""The fork's heads, its roots and its parser."""

import torch
from models import common
from torch import nn


class Detect(nn.Module):
    """Two landmarks come between the objectness and the classes."""

    extra = 4

    def __init__(self, nc, anchors, widths):
        super().__init__()
        self.nc, self.no, self.nl, self.na = nc, nc + 5 + self.extra, len(anchors), len(anchors[0]) // 2
        self.register_buffer("anchors", torch.tensor(anchors).float().view(self.nl, -1, 2))
        self.m = nn.ModuleList(nn.Conv2d(width, self.na * self.no, 1) for width in widths)

    def convolved(self, level, x):
        return self.m[level](x)

    def sizes(self, logits):
        return 4 * logits.sigmoid() ** 2

    def rest(self, values, cells, stride):
        marks = (values[..., 1:5] + cells.repeat(1, 1, 2)) * stride
        return [values[..., :1].sigmoid(), marks, values[..., 5:].sigmoid()]

    def forward(self, x):
        maps, rows = [], []
        for level, features in enumerate(x):
            raw = self.convolved(level, features)
            batch, _, height, width = raw.shape
            maps.append(values := raw.view(batch, self.na, self.no, height, width).permute(0, 1, 3, 4, 2))
            if not self.training:
                y, z = torch.meshgrid(torch.arange(height), torch.arange(width), indexing="ij")
                cells, stride = torch.stack([z, y], 2).to(raw), self.stride[level].to(raw)
                centres = (2 * values[..., :2].sigmoid() - 0.5 + cells) * stride
                sizes = self.sizes(values[..., 2:4]) * self.anchors[level].view(1, -1, 1, 1, 2) * stride
                rows.append(torch.cat([centres, sizes, *self.rest(values[..., 4:], cells, stride)], 4).flatten(1, 3))
        return maps if self.training else (torch.cat(rows, 1), maps)


class Pose(Detect):
    """Its landmarks follow the classes, and it scales its convolutions' outputs, as YOLOv7 does."""

    def __init__(self, nc, anchors, widths):
        super().__init__(nc, anchors, widths)
        self.gains = nn.ParameterList(torch.ones(1, self.na * self.no, 1, 1) for _ in widths)

    def convolved(self, level, x):
        return self.m[level](x) * self.gains[level]

    def rest(self, values, cells, stride):
        return [values[..., : 1 + self.nc].sigmoid(), (values[..., 1 + self.nc :] + cells.repeat(1, 1, 2)) * stride]


class Alike(Detect):
    def rest(self, values, cells, stride):
        return [values.sigmoid()]


class Plain(Alike):
    """Stock's under another name."""

    extra = 0


class Exponential(Plain):
    def sizes(self, logits):
        return logits.exp()


class Counting(Detect):
    """Its code knows that there are three classes."""

    def rest(self, values, cells, stride):
        return [*super().rest(values, cells, stride)[:2], values[..., [5, 6, 7]].sigmoid()]


def layer_of(name, arguments, widths, config):
    """And the width that it gives."""
    if name == "nn.Upsample":
        return nn.Upsample(None, *arguments[1:]), widths[0]
    if name in globals():
        return globals()[name](config["nc"], config["anchors"], widths), None
    block = getattr(common, name)
    if name in ("Concat", "Fusion"):
        return block(*arguments), sum(widths) if name == "Concat" else widths[0]
    return block(widths[0], *arguments), arguments[0] if arguments else widths[0]


class Model(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.yaml, self.model, self.save, widths = config, nn.Sequential(), [], []
        for index, (origin, _, name, arguments) in enumerate(config["backbone"] + config["head"]):
            origins = origin if isinstance(origin, list) else [origin]
            layer, width = layer_of(name, arguments, [widths[n] for n in origins] if index else [3], config)
            layer.i, layer.f = index, origin
            self.model.append(layer)
            self.save += [n % index for n in origins if n != -1]
            widths.append(width)
        self.stride = layer.stride = torch.tensor([8.0, 16.0])
        layer.anchors /= self.stride.view(-1, 1, 1)

    def outputs(self, x):
        outputs = []
        for layer in self.model:
            sources = [layer.f] if isinstance(layer.f, int) else layer.f
            inputs = [x if n == -1 else outputs[n] for n in sources]
            outputs.append(x := layer(inputs[0] if isinstance(layer.f, int) else inputs))
        return outputs

    def forward(self, x):
        print("a fork that prints")
        return self.outputs(x)[-1]


class Driving(Model):
    """It centres its images itself, and also gives a map of the road."""

    def forward(self, x):
        outputs = self.outputs(2 * x - 1)
        return outputs[-1], outputs[3][:, :2].sigmoid()
