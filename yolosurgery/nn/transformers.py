"""The attention inside C3TR."""

from torch import Tensor, nn

from yolosurgery.nn.block import Block, is_count, sequence
from yolosurgery.nn.convs import CONV
from yolosurgery.nn.rows import Builder
from yolosurgery.nn.stock import Stock, Width, a, run_of, through
from yolosurgery.nn.torch_layers import Linear


class TransformerLayer(Stock):
    parts = {**dict.fromkeys(("q", "k", "v", "fc1", "fc2"), a("Linear")), "ma": a("MultiheadAttention")}
    has_row, since, ultralytics_file = False, 5.0, "transformer"

    def forward(self, x: Tensor) -> Tensor:
        tokens = x + self.ma(self.q(x), self.k(x), self.v(x))[0]
        return tokens + self.fc2(self.fc1(tokens))

    def width(self, x: Width) -> Width:
        return x

    @classmethod
    def build(cls, make: Builder, width: int) -> Block:
        if width % 4:
            raise ValueError("a transformer's width must be a multiple of 4")
        attention: Block = nn.MultiheadAttention(width, 4, device="meta")
        attention.in_proj_weight, attention.in_proj_bias = make.empty(3 * width, width), make.empty(3 * width)
        attention.out_proj = Linear.build(make, width, True)
        q, k, v, fc1, fc2 = (Linear.build(make, width, False) for _ in range(5))
        return make.block(cls, q=q, k=k, v=v, ma=attention, fc1=fc1, fc2=fc2)


class TransformerBlock(Stock):
    parts = {"linear": a("Linear"), "tr": run_of("TransformerLayer"), "c2": is_count}
    parts["conv"] = lambda value: value is None or CONV(value)
    has_row, since, ultralytics_file = False, 5.0, "transformer"

    def forward(self, x: Tensor) -> Tensor:
        if self.conv is not None:
            x = self.conv(x)
        tokens = x.flatten(2).permute(2, 0, 1)
        return self.tr(tokens + self.linear(tokens)).permute(1, 2, 0).reshape(x.shape)

    def width(self, x: Width) -> Width:
        return through(x, *filter(None, [self.conv]), self.linear)

    @classmethod
    def build(cls, make: Builder, width: int, n: int) -> Block:
        layers = sequence(*(TransformerLayer.build(make, width) for _ in range(n)))
        return make.block(cls, conv=None, linear=Linear.build(make, width, True), tr=layers, c2=width)
