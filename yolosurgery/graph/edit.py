"""The contract between a rewrite and the engine. A rewrite describes an edit and changes nothing itself."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

from yolosurgery.graph.maker import Maker
from yolosurgery.nn.blocks import Block
from yolosurgery.nn.network import has_stock_root, members, sources
from yolosurgery.nn.stock import class_name, class_path, foreign_parts, stock_kind


@dataclass
class Site:
    """One top-level layer, as a rewrite sees it."""

    network: Block
    index: int
    original_index: int  # its number in the input, which is what users know it by
    width: int | None  # of its input
    has_weights: bool  # False for a yaml
    exact_dtype: torch.dtype | None  # for constants that fp16 cannot hold; None keeps the model's own
    original_names: Sequence[str] = ()  # the input's classes, which the options speak of
    kept_classes: list[int] | None = None  # which of those are left, if not all

    @cached_property
    def layer(self) -> Block:
        return self.network.model[self.index]

    @cached_property
    def kind(self) -> str | None:
        """None unless the layer is stock throughout."""
        return stock_kind(self.layer)

    @property
    def is_head(self) -> bool:
        return self.index == len(self.network.model) - 1

    @property
    def sole_reader(self) -> Block:
        """The next layer, if it reads this one and nothing else does."""
        if self.is_head or not has_stock_root(self.network):
            return None
        layers = self.network.model
        readers = [layer for layer in layers if self.index in sources(layer.f, layer.i)]
        following = layers[self.index + 1]
        return following if readers == [following] and isinstance(following.f, int) else None

    def unreachable(self, *names: str) -> "Refusal | None":
        """A refusal if the layer holds a class of one of these names in a way that no rewrite can handle."""
        first = members(self.layer)[0]
        if class_name(first) not in names:
            return None
        for part, reason in foreign_parts(self.layer):
            where = "it" if part is first else f"the {class_name(part)} in it"
            return Refusal(
                f"{where} is not stock ({'.'.join(class_path(part))}: {reason}), "
                "so the stock rule could give a wrong model that still passes the check"
            )
        return Refusal("its row repeats it; give each repeat a row of its own") if first is not self.layer else None


@dataclass(frozen=True)
class Edit:
    """Replace `replaces` consecutive layers with the `becomes` layers that `build` returns."""

    build: Callable[[Maker], list[Block]]
    replaces: int = 1
    becomes: int = 1
    wiring: Mapping[int, list[int]] = field(default_factory=dict)  # new layers that read other than the one before
    root: Mapping[str, Any] = field(default_factory=dict)  # attributes to set on the model
    yaml: Mapping[str, Any] = field(default_factory=dict)
    kept_classes: list[int] | None = None
    summary: tuple[str, str] | None = None  # before and after, where the layers' own descriptions do not show it
    note: str | None = None


@dataclass(frozen=True)
class Already:
    """The layer has the form asked for."""

    how: str
    covers: int = 1  # layers


@dataclass(frozen=True)
class LeftAlone:
    """The layer is of a related kind, to which the rewrite does not apply."""

    reason: str


@dataclass(frozen=True)
class Refusal:
    """The layer cannot take the form asked for, so the whole request fails."""

    reason: str


UNKNOWN_WIDTH = Refusal("it follows a block that is not stock, so its number of input channels is unknown")

Outcome = Edit | Already | LeftAlone | Refusal | None
