"""The transformer inside C3TR."""

from torch import Tensor, nn

from yolosurgery.nn.block import Block, ConvLike, is_count, make_sequential
from yolosurgery.nn.convs import is_conv
from yolosurgery.nn.row_types import PartBuilder
from yolosurgery.nn.stock import Stock, Width, is_a, is_sequence_of, run_through
from yolosurgery.nn.torch_layers import Linear

_ATTENTION_HEADS = 4
_is_linear = is_a("Linear")


class TransformerLayer(Stock):
    """Self-attention and a two-layer MLP, each with a residual, on (tokens, batch, channels). It has no LayerNorm."""

    parts = {**dict.fromkeys(("q", "k", "v", "fc1", "fc2"), _is_linear), "ma": is_a("MultiheadAttention")}
    has_row = False
    since = 5.0
    ultralytics_file = "transformer"

    def forward(self, x: Tensor) -> Tensor:
        attended = self.ma(self.q(x), self.k(x), self.v(x))[0]
        tokens = x + attended
        return tokens + self.fc2(self.fc1(tokens))

    def width(self, x: Width) -> Width:
        return x

    @classmethod
    def build(cls, make: PartBuilder, width: int) -> Block:
        if width % _ATTENTION_HEADS:
            raise ValueError(f"a transformer's width must be a multiple of {_ATTENTION_HEADS}")
        attention: Block = nn.MultiheadAttention(width, _ATTENTION_HEADS, device="meta")
        attention.in_proj_weight = make.empty_parameter(3 * width, width)
        attention.in_proj_bias = make.empty_parameter(3 * width)
        attention.out_proj = Linear.build(make, width, bias=True)
        q, k, v, fc1, fc2 = (Linear.build(make, width, bias=False) for _ in range(5))
        return make.block(cls, q=q, k=k, v=v, ma=attention, fc1=fc1, fc2=fc2)


class TransformerBlock(Stock):
    """TransformerLayers on the positions of a feature map, after an optional Conv and a learned position embedding."""

    parts = {
        "linear": _is_linear,
        "tr": is_sequence_of("TransformerLayer"),
        "c2": is_count,
        "conv": lambda value: value is None or is_conv(value),
    }
    has_row = False
    since = 5.0
    ultralytics_file = "transformer"

    conv: ConvLike | None
    linear: Block

    def forward(self, x: Tensor) -> Tensor:
        if self.conv is not None:
            x = self.conv(x)
        tokens = x.flatten(2).permute(2, 0, 1)
        tokens = self.tr(tokens + self.linear(tokens))
        return tokens.permute(1, 2, 0).reshape(x.shape)

    def width(self, x: Width) -> Width:
        if self.conv:
            x = run_through(x, self.conv)
        return run_through(x, self.linear)

    @classmethod
    def build(cls, make: PartBuilder, width: int, n: int) -> Block:
        layers = make_sequential(*(TransformerLayer.build(make, width) for _ in range(n)))
        return make.block(cls, conv=None, linear=Linear.build(make, width, bias=True), tr=layers, c2=width)
