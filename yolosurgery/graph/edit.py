"""The contract between a rewrite and the engine. A rewrite describes an edit and changes nothing itself."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from yolosurgery.flags import flag
from yolosurgery.graph.interface import Interface
from yolosurgery.graph.maker import Maker
from yolosurgery.model.network import LEAVE_IT_OUT, Network
from yolosurgery.model.weights import Weights
from yolosurgery.nn.block import Block, class_name, class_path, members
from yolosurgery.nn.class_probes import known_name
from yolosurgery.nn.stock import Kind, Width, foreign_parts, stock_kind

Build = Callable[[Maker], list[Block]]


@dataclass(frozen=True)
class Site:
    """One top-level layer, as a rewrite sees it."""

    weights: Weights
    index: int = 0
    original_index: int = 0  # its number in the input, which is what users know it by
    width: Width = None  # of its input
    has_weights: bool = True  # False for a yaml
    original_names: Sequence[str] = ()  # the input's classes, which the options speak of
    interface: Interface = Interface()  # so far

    @property
    def network(self) -> Network:
        return self.weights.trained

    @cached_property
    def layer(self) -> Block:
        return self.network.layers[self.index]

    @property
    def versions(self) -> list[Block]:
        """The layer in the model and in its EMA. A condition on values must hold for both."""
        return [network.layers[self.index] for network in self.weights]

    @cached_property
    def kind(self) -> Kind | None:
        """None unless the layer is stock throughout. A Conv may have any activation."""
        return stock_kind(self.layer, but_activations=True)

    @property
    def is_head(self) -> bool:
        return self.index == len(self.network.layers) - 1

    @property
    def sole_reader(self) -> Block | None:
        """The next layer, if it reads this one and nothing else does."""
        if not self.network.is_wired or self.network.readers(self.index) != [self.index + 1]:
            return None
        following = self.network.layers[self.index + 1]
        return following if isinstance(following.f, int) else None

    @property
    def way_out(self) -> str:
        """What to say after refusing a block that is not stock."""
        if not self.has_weights:
            return LEAVE_IT_OUT
        return (
            self.network.way_to_run + f". {flag('--strip', True)} alone saves it as it is" * self.network.is_from_file
        )

    def unreachable(self, *kinds: Kind) -> "Refusal | None":
        """A refusal if the layer has the name of one of these kinds, in a way that no rewrite can handle."""
        first = members(self.layer)[0]
        if known_name(first) not in [kind.name for kind in kinds]:
            return None
        for part, reason in foreign_parts(self.layer, but_activations=True):
            where = "it" if part is first else f"the {class_name(part)} in it"
            return Refusal(
                f"{where} is not stock ({'.'.join(class_path(part))}: {reason}), "
                f"so the stock rule could give a wrong model. {self.way_out}"
            )
        return Refusal("its row repeats it; give each repeat a row of its own") if first is not self.layer else None


@dataclass(frozen=True)
class Edit:
    """Replace `replaces` consecutive layers with the `becomes` layers that `build` returns.

    It is planned once, and built for the model and again for its EMA. So `build` takes every tensor from
    `make.layers`, never from the site.
    """

    build: Build
    replaces: int = 1
    becomes: int = 1
    wiring: Mapping[int, list[int]] = field(default_factory=dict)  # new layers that read other than the one before
    kept_inputs: Sequence[int] | None = None  # by position, if it no longer reads all of them
    rows: Sequence[Sequence[Any]] = ()  # [number, module, args] for each new layer, where we cannot spell them
    # If it gives other channels than before: by index, the later layers that take them in, each rebuilt as one layer.
    readers: Mapping[int, Build] = field(default_factory=dict)
    root: Mapping[str, Any] = field(default_factory=dict)  # attributes to set on the model
    yaml: Mapping[str, Any] = field(default_factory=dict)
    interface: Interface = Interface()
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


SEPARATE_CONVS = f"v1.0 keeps the head's convolutions as separate layers. Add {flag('--target')} to bring them in"


def unknown_width(site: Site) -> Refusal:
    return Refusal(f"it follows a block that is not stock, so its number of input channels is unknown. {site.way_out}")


Outcome = Edit | Already | LeftAlone | Refusal | None
Plan = Callable[[Site], Outcome]
