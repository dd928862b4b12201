"""The page's diagrams and charts, as inline SVG."""

import math
from collections.abc import Sequence

from PIL import Image
from torch import Tensor

from yolosurgery.parity.detections import Box
from yolosurgery.report.markup import Markup, data_url, tag
from yolosurgery.report.wording import error, in_full
from yolosurgery.results import BlockInfo, LayerError


def as_image(rgb: Tensor) -> Image.Image:
    return Image.fromarray((rgb.clamp(0, 1) * 255).round().byte().permute(1, 2, 0).contiguous().numpy())


def blocks(infos: Sequence[BlockInfo], side: str) -> Markup:
    """A row of boxes, one for each layer."""

    def box(info: BlockInfo) -> Markup:
        channels = f"{info.channels_in or '?'} → {info.channels_out or '?'} ch"
        return tag(
            "div",
            tag("b", info.name),
            tag("span", channels),
            tag("span", f"{in_full(info.parameters)} params"),
            class_="block",
        )

    return tag("div", map(box, infos), class_=f"blocks {side}")


def error_by_layer(layers: Sequence[LayerError], tolerance: float) -> Markup:
    """Bars on a logarithmic axis, with the tolerance as a line."""
    width, height, left, bottom = 960, 220, 48, 24
    low = -9
    high = max(-3, *(math.ceil(math.log10(min(e, 10))) for e in (tolerance, *(n.error for n in layers)) if e > 0))

    def level(value: float) -> float:
        exponent = min(max(math.log10(value), low), high) if value > 0 else low
        return 8 + (height - bottom - 8) * (high - exponent) / (high - low)

    step = (width - left) / len(layers)
    parts = []
    for exponent in range(low, high + 1, 1 if high - low < 8 else 2):
        y = level(10.0**exponent)
        parts += [
            tag("line", x1=left, x2=width, y1=y, y2=y, class_="grid"),
            tag("text", f"1e{exponent}", x=left - 6, y=y + 4, text_anchor="end"),
        ]
    for number, layer in enumerate(layers):
        x, y = left + number * step, min(level(layer.error), height - bottom - 1)
        kind = "over" if layer.error > tolerance else "rewritten" if layer.rewritten else "plain"
        title = tag("title", f"layer {layer.layer} ({layer.name}): {error(layer.error)}")
        parts.append(
            tag("rect", title, x=x + step * 0.15, y=y, width=step * 0.7, height=height - bottom - y, class_=kind)
        )
        if step > 18 or number % 5 == 0:
            parts.append(tag("text", layer.layer, x=x + step / 2, y=height - 8, text_anchor="middle"))
    y = level(tolerance)
    parts += [
        tag("line", x1=left, x2=width, y1=y, y2=y, class_="limit"),
        tag("text", "tolerance", x=width - 4, y=y - 5, text_anchor="end"),
    ]
    return tag("svg", parts, viewBox=f"0 0 {width} {height}", class_="chart", role="img", aria_label="Error by layer")


def paired_bars(a: float, b: float) -> Markup:
    return tag(
        "div",
        [tag("i", style=f"width:{100 * value:.1f}%", class_=side) for value, side in ((a, "a"), (b, "b"))],
        class_="bars",
    )


def detections(rgb: Tensor, boxes: Sequence[Box], names: Sequence[str]) -> Markup:
    """The image with its boxes over it. Labels are SVG text, so any script shows in the reader's own fonts."""
    height, width = rgb.shape[1:]
    parts = [tag("image", href=data_url(as_image(rgb)), width=width, height=height)]
    size = max(width, 224) / 32
    for box in sorted(boxes, key=lambda box: box.status != "matched"):
        left, top, right, bottom = box.corners or (0, 0, width, height)
        name = names[box.label] if box.label < len(names) else box.label
        label = f"{name} {box.score:.2f}" + ("" if box.status == "matched" else f" ({box.status})")
        outline = tag("rect", x=left, y=top, width=right - left, height=bottom - top)
        text = tag("text", label, x=max(left, 0) + 3, y=max(top - 5, size), font_size=size)
        parts.append(tag("g", outline, text, class_=box.status))
    return tag("svg", parts, viewBox=f"0 0 {width} {height}", class_="photo", role="img")
