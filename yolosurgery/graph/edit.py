"""The contract between a rewrite and the engine. A rewrite describes an edit and changes nothing itself."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from yolosurgery.flags import flag
from yolosurgery.graph.interface import Interface
from yolosurgery.graph.maker import Maker
from yolosurgery.model.network import DROP_OPTION_ADVICE, Network
from yolosurgery.model.weights import Weights
from yolosurgery.nn.block import Block, class_name, class_path, layer_blocks
from yolosurgery.nn.class_probes import stock_class_name
from yolosurgery.nn.stock import Kind, Width, fully_stock_kind, non_stock_parts

Build = Callable[[Maker], list[Block]]


@dataclass(frozen=True)
class Site:
    """One top-level layer, as a rewrite sees it."""

    weights: Weights
    index: int = 0
    original_index: int = 0  # its number in the input, which is what users know it by
    width: Width = None  # the channels of its input, or None if they are unknown
    has_weights: bool = True  # False for a yaml
    original_names: Sequence[str] = ()  # the input's classes, which the options refer to
    interface: Interface = Interface()  # how earlier rewrites changed the images, classes and anchors

    @property
    def network(self) -> Network:
        """The model that the rewrite is planned on."""
        return self.weights.trained

    @cached_property
    def layer(self) -> Block:
        """The layer's module."""
        return self.network.layers[self.index]

    @property
    def versions(self) -> list[Block]:
        """The layer in the model and in its EMA. A condition on weights must hold for both."""
        return [network.layers[self.index] for network in self.weights]

    @cached_property
    def kind(self) -> Kind | None:
        """The layer's stock kind, or None unless it is stock throughout. A Conv may have any activation."""
        return fully_stock_kind(self.layer, ignore_activations=True)

    @property
    def is_head(self) -> bool:
        """Whether this is the model's last layer."""
        return self.index == len(self.network.layers) - 1

    @property
    def sole_consumer(self) -> Block | None:
        """The next layer, if this one is its only input and nothing else reads this one."""
        if not self.network.is_wired or self.network.consumers(self.index) != [self.index + 1]:
            return None
        following = self.network.layers[self.index + 1]
        return following if isinstance(following.f, int) else None


@dataclass(frozen=True)
class Edit:
    """Replace `replaces` consecutive layers with the `becomes` layers that `build` returns.

    It is planned once, and built for the model and again for its EMA. So `build` takes every tensor from
    `make.layers`, never from the site.
    """

    build: Build
    replaces: int = 1
    becomes: int = 1
    # The inputs of each new layer that does not just read the one before. All are positions among the new layers.
    wiring: Mapping[int, list[int]] = field(default_factory=dict)
    kept_inputs: Sequence[int] | None = None  # positions in the layer's `from`, if it no longer reads them all
    rows: Sequence[Sequence[Any]] = ()  # [number, module, args] for each new layer, where we cannot write its yaml row
    # If the layer's output channels change: a build for each later layer that consumes them, by index.
    readers: Mapping[int, Build] = field(default_factory=dict)
    root: Mapping[str, Any] = field(default_factory=dict)  # attributes to set on the model
    yaml: Mapping[str, Any] = field(default_factory=dict)  # keys to set in its yaml
    interface: Interface = Interface()
    summary: tuple[str, str] | None = None  # before and after, where the layers' descriptions do not show the change
    note: str | None = None

    def touched_layers(self, index: int) -> list[int]:
        """Return the layers that this edit replaces or rebuilds when it is made at layer `index`."""
        return [*range(index, index + self.replaces), *self.readers]


@dataclass(frozen=True)
class Already:
    """The layer already has the form asked for."""

    description: str
    layer_count: int = 1  # of the layers that make up that form


@dataclass(frozen=True)
class LeftAlone:
    """The layer is of a related kind, to which the rewrite does not apply."""

    reason: str


@dataclass(frozen=True)
class Refusal:
    """The layer cannot take the form asked for, so the whole request fails.

    `reason` is the cause alone, as a clause. `advice` is the next step, as a sentence. Neither ends in a full stop.
    """

    reason: str
    advice: str | None = None

    @property
    def message(self) -> str:
        """The reason followed by any advice."""
        return f"{self.reason}. {self.advice}" if self.advice else self.reason


class NonStockRefusal(Refusal):
    """A refusal because some block is not stock.

    For a checkpoint, its advice is how to run that block's code. For a yaml or a live model, it can only be to leave
    the option out.
    """


Outcome = Edit | Already | LeftAlone | Refusal | None
Plan = Callable[[Site], Outcome]


def refuse_non_stock(site: Site, reason: str) -> Refusal:
    """Return a refusal that is due to a block that is not stock, with the advice that suits this model."""
    if not site.has_weights:
        return NonStockRefusal(reason, DROP_OPTION_ADVICE)
    advice = site.network.run_advice
    if site.network.is_from_file:
        advice += f". {flag('--strip', True)} alone saves it as it is"
    return NonStockRefusal(reason, advice)


def refuse_lookalike(site: Site, *kinds: Kind) -> Refusal | None:
    """Return a refusal if the layer has the class name of one of these kinds, but is not stock or is repeated."""
    first = layer_blocks(site.layer)[0]
    if stock_class_name(first) not in [kind.name for kind in kinds]:
        return None
    if foreign := next(non_stock_parts(site.layer, ignore_activations=True), None):
        part, difference = foreign
        subject = "it" if part is first else f"the {class_name(part)} in it"
        path = ".".join(class_path(part))
        return refuse_non_stock(
            site, f"{subject} is not stock ({path}: {difference}), so the stock rule could give a wrong model"
        )
    if first is not site.layer:
        return Refusal("its row repeats it", "Give each repeat a row of its own")
    return None


def refuse_unknown_width(site: Site) -> Refusal:
    """Return the refusal of a rewrite that needs `site.width` where that is None."""
    return refuse_non_stock(site, "it follows a block that is not stock, so its number of input channels is unknown")


def refuse_separate_head_convs() -> Refusal:
    """Return the refusal of a rewrite that needs the output convolutions inside the head."""
    return Refusal("v1.0 keeps the head's convolutions as separate layers", f"Add {flag('--target')} to bring them in")
