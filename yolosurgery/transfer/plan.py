"""--cfg: a plan for a trained model's tensors in an architecture that its user edited. The engine carries it out."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from yolosurgery.errors import InputError, RequestError
from yolosurgery.flags import flag
from yolosurgery.graph.cost import parameters
from yolosurgery.graph.maker import Derived, Maker
from yolosurgery.graph.splice import LayerOrigin, Position
from yolosurgery.model.copies import clone
from yolosurgery.model.head import Head
from yolosurgery.model.network import Network
from yolosurgery.model.probing import undisturbed
from yolosurgery.model.weights import Weights
from yolosurgery.nn.activations import SILU
from yolosurgery.nn.block import Block, class_name, layer_name
from yolosurgery.nn.bottlenecks import BottleneckCSP
from yolosurgery.nn.stock import kind_of, stock_kind, structure
from yolosurgery.results import LayerTransfer, Transfer
from yolosurgery.transfer import architecture, identity_init
from yolosurgery.transfer.architecture import Config
from yolosurgery.transfer.flows import trace_flows
from yolosurgery.transfer.levels import interface_of, match_levels
from yolosurgery.transfer.matching import match_layers
from yolosurgery.transfer.sources import Sources, find_twins, lanes_in_step

_LABELS = ("i", "f", "type", "np", "training", "inplace")


def _check_source(network: Network) -> None:
    head = network.head
    reasons = {
        f"cannot run {next(iter(network.unknown_parts()), '')}. {network.way_to_run}": not network.can_run,
        "is for detectors with YOLOv5's levels, and this model has another head. Leave it out": not head.is_detector,
        "follows the layers' `from`, and this model's own code wires them. Leave it out": not network.is_wired,
        "needs the BatchNorms, and this model is fused. Use the file that training saved": network.is_fused,
        f"needs the head as v2.0 and later have it. First convert with {flag('--target', 'v7.0')}": (
            not head.has_own_convs or (head.is_anchored and head.is_for_ultralytics)
        ),
    }
    if reason := next((reason for reason, holds in reasons.items() if holds), None):
        raise RequestError(f"{flag('--cfg')} {reason}.")
    if broken := network.broken_tensors():
        raise InputError(f"The model's {broken[0]} holds NaN or infinity. Use an earlier epoch.")


def _check_heads(old: Head, new: Head) -> None:
    if not new.is_detector or (old.columns, old.classes_come_last) != (new.columns, new.classes_come_last):
        raise RequestError(
            f"The yaml's {class_name(new.module)} predicts other things than the model's {class_name(old.module)}. "
            "Keep the model's head in the yaml. train.py --weights can then change it, as no layer is renumbered."
        )


def _settings(layer: Block) -> object:
    """All but its tensors."""
    if stock_kind(layer, but_activations=True):
        return stock_kind(layer, but_activations=True), structure(layer)
    plain = (bool, int, float, str, tuple)
    each = ((part, vars(part).items()) for part in layer.modules())
    return [(type(part), {k: v for k, v in state if type(v) in plain and k not in _LABELS}) for part, state in each]


class TransferPlan:
    """Planning changes nothing of `weights`. `config` ends as the yaml of the result."""

    def __init__(self, weights: Weights, wanted: Config) -> None:
        self._old = old = weights.predicting.clone()
        _check_source(old)
        activation = {} if old.usual_activation == SILU else {"activation": old.usual_activation.spelling}
        self.config = {**wanted, **activation, **wanted, "nc": old.head.classes, "ch": old.channels}
        self.config.pop("channels", None)
        self.config.update({"names": old.root.names} if "names" in wanted else {})
        self._new = new = architecture.untrained(self.config, architecture.parser_of(old))
        _check_heads(old.head, new.head)
        self.levels = match_levels(old, new, wanted.get("anchors"))
        self.interface, side = interface_of(self.levels, old.head), 2 * max(old.size_step, new.size_step)
        flows = trace_flows(old, side), trace_flows(new, side)
        self.layers = match_layers(old, new, flows)
        twins = find_twins(old, new, self.layers, self.levels)
        with undisturbed():
            self._prepare_head()
            for pair in twins:
                self._take_settings(pair.new, pair.old)
            gains, transparent = identity_init.settle(new, Sources(weights, twins, flows).found, flows[1])
            self._flows = flows[0], trace_flows(new, side, gains)
            self._sources = Sources(weights, twins, self._flows)
            self._fill(transparent)
        self.has_plain_newcomers = bool(transparent)

    def _prepare_head(self) -> None:
        head = self._new.head
        for index, level in enumerate(self.levels):
            head.silence(index, level.new_anchors)
        if head.is_anchored:
            head.set_anchors(torch.stack([level.sizes for level in self.levels if level.sizes is not None]))
            self.config["anchors"] = head.listed_anchors
        if head.is_anchored and self._old.is_from_file:
            head.take_form_of(self._old.head)

    @staticmethod
    def _take_settings(new: Block, old: Block) -> None:
        """Those that no yaml gives."""
        if "running_mean" in new._buffers and "running_mean" in old._buffers:
            new.eps, new.momentum = old.eps, old.momentum
        if kind_of(new) is kind_of(old) is BottleneckCSP:
            new.act = clone(old.act)

    def _fill(self, transparent: set[str]) -> None:
        """The new channels' statistics depend on the carried weights before them."""
        olds, news = self._old.root.state_dict(), self._new.root.state_dict()
        for name, source in self._sources.found.items():
            news[name].copy_(source.arrange(olds[source.name].cpu().to(news[name])) + source.rest_of(news[name]))
        means = {name: source for name, source in self._sources.found.items() if name.endswith(".running_mean")}
        known = {name.rpartition(".")[0]: source.axes[0].new for name, source in means.items()}
        identity_init.calibrate(self._new, known, transparent)

    def _is_unchanged(self, index: int) -> bool:
        if index not in self.layers:
            return False
        old, new = self._old.layers[self.layers[index]], self._new.layers[index]
        if new is self._new.head.module and (self.interface.anchors or self.has_resized_anchors):
            return False
        sources = [
            self._sources.found.get(f"model.{index}.{name}") for name in new.state_dict() if "anchor" not in name
        ]
        is_alike = layer_name(old) == layer_name(new) and _settings(old) == _settings(new)
        return is_alike and all(source and source.is_unchanged for source in sources)

    @property
    def has_resized_anchors(self) -> bool:
        return any(level.is_resized for level in self.levels)

    def _gives_the_same_channels(self, index: int) -> bool:
        old, new = self._flows[0].gives.get(f"model.{self.layers[index]}"), self._flows[1].gives.get(f"model.{index}")
        if not old or not new:
            return True
        axis, widths = (
            lanes_in_step(new, old, self._sources.makers),
            [sum(n.width for n in side) for side in (old, new)],
        )
        return axis.new == axis.old and widths == [len(axis.new)] * 2 and set(axis.gains or ()) == {1}

    def _carried(self, make: Maker, name: str, fresh: Tensor, olds: dict[str, Any]) -> Tensor:
        is_learned = isinstance(fresh, nn.Parameter)
        if (source := self._sources.found.get(name)) is None:
            values = fresh.detach().clone()
            values = make.tensor(values, make.exact_dtype) if values.is_floating_point() else make.tensor(values).long()
            return make.parameter(values) if is_learned else values
        if source.is_unchanged:
            return olds[source.name]
        old = olds[source.name]
        if is_learned:
            return make.parameter(Derived((old,), source.arrange, source.rest_of(fresh).to(old)))
        old = make.tensor(old, make.exact_dtype) if source.offset else old
        return source.arrange(old) + source.rest_of(fresh).to(old)

    def _build(self, index: int, make: Maker) -> list[Block]:
        layer, olds = clone(self._new.layers[index]), make.network.root.state_dict(keep_vars=True)
        for prefix, part in layer.named_modules(prefix=f"model.{index}"):
            for name, fresh in [*part.named_parameters(recurse=False), *part.named_buffers(recurse=False)]:
                setattr(part, name, self._carried(make, f"{prefix}.{name}", fresh, olds))
        if index == len(self._new.layers) - 1:
            layer.stride = layer.stride.to(make.network.head.stride_tensor)
            Head(layer).forget_caches(str(layer.stride.device))
        return [layer]

    @property
    def root_stride(self) -> Tensor:
        """With the depth that the backbone goes to, which images have to be a multiple of."""
        strides = self._new.head.strides
        seen = (self._flows[1].strides.get(f"model.{index}", ()) for index in range(len(self._new.layers)))
        deepest = max(stride for found in seen for stride in found[:1])
        return torch.tensor([*strides, *([float(deepest)] if deepest > max(strides) else [])]).to(
            self._old.head.stride_tensor
        )

    def positions(self) -> Iterator[Position]:
        for index, layer in enumerate(self._new.layers):
            start = next(old for new, old in self.layers.items() if new >= index)
            is_old = index in self.layers
            is_comparable = not is_old or self._gives_the_same_channels(index)
            place = LayerOrigin(range(start, start + is_old), not self._is_unchanged(index), is_comparable)
            yield Position(place, layer.f, partial(self._build, index))

    @property
    def substitutes(self) -> dict[int, int]:
        """The added layers that are read where an old one was, with that one."""
        last, found = len(self._new.layers) - 1, {}
        for index, origin in self.layers.items():
            news, olds = self._new.sources(index), self._old.sources(origin)
            places = [level.old for level in self.levels] if index == last else list(range(len(olds)))
            pairs = [(new, olds[n]) for new, n in zip(news, places, strict=False) if n is not None]
            found.update({new: old for new, old in pairs if new >= 0 <= old and new not in self.layers})
        return found

    def transfer(self) -> Transfer:
        rows = []
        for index, layer in enumerate(self._new.layers):
            sources = (self._sources.found.get(name) for name, _ in layer.named_parameters(prefix=f"model.{index}"))
            kept, origin = sum(source.count for source in sources if source), self.layers.get(index)
            had = 0 if origin is None else parameters(self._old.layers[origin])
            rows.append(LayerTransfer(origin, index, layer_name(layer), kept, parameters(layer) - kept, had - kept))
        for origin, layer in enumerate(self._old.layers):
            if origin not in self.layers.values():
                rows.append(LayerTransfer(origin, None, layer_name(layer), 0, 0, parameters(layer)))
        return Transfer(sum(r.kept for r in rows), sum(r.new for r in rows), sum(r.dropped for r in rows), rows)
