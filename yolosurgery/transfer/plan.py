"""--cfg: planning where a trained model's weights go in an architecture that its user edited.

train.py matches weights by layer number, and so loses all those after an inserted row. Here the new model is built
untrained, and its layers, detection levels and channels are matched to the old ones by their structure. `graph.engine`
then builds each layer from the plan, for the model and for its EMA.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from yolosurgery.errors import InputError, RequestError
from yolosurgery.flags import flag
from yolosurgery.graph.channels import has_running_stats, trace_any_model
from yolosurgery.graph.cost import count_parameters
from yolosurgery.graph.maker import Derived, Maker
from yolosurgery.graph.splice import LayerOrigin, PlannedLayer
from yolosurgery.model.copies import clone
from yolosurgery.model.head import Head
from yolosurgery.model.network import Network
from yolosurgery.model.probing import isolated_run
from yolosurgery.model.weights import Weights
from yolosurgery.nn.activations import SILU
from yolosurgery.nn.block import Block, class_name, layer_name
from yolosurgery.nn.bottlenecks import BottleneckCSP
from yolosurgery.nn.stock import fully_stock_kind, kind_of, structure
from yolosurgery.results import LayerTransfer, Transfer
from yolosurgery.transfer import architecture, identity_init
from yolosurgery.transfer.architecture import Config
from yolosurgery.transfer.levels import describe_interface, match_levels
from yolosurgery.transfer.matching import match_layers
from yolosurgery.transfer.sources import ModulePair, TensorMatcher, align_channels, pair_modules

_INCIDENTAL_ATTRIBUTES = ("i", "f", "type", "np", "training", "inplace")  # these do not change what a module computes
_PLAIN_TYPES = (bool, int, float, str, tuple)


def _check_trained_model(network: Network) -> None:
    """Raise unless --cfg can take this model's weights."""
    head = network.head
    cfg = flag("--cfg")
    if not network.can_run:
        raise RequestError(f"{cfg} cannot run {network.describe_non_stock()[0]}. {network.run_advice}.")
    if not head.is_detector:
        raise RequestError(
            f"{cfg} is for detectors with YOLOv5's levels, and this model has another head. Leave it out."
        )
    if not network.is_wired:
        raise RequestError(f"{cfg} follows the layers' `from`, and this model's own code wires them. Leave it out.")
    if network.is_fused:
        raise RequestError(f"{cfg} needs the BatchNorms, and this model is fused. Use the file that training saved.")
    if not head.holds_convs or (head.is_anchored and head.is_for_ultralytics):
        raise RequestError(
            f"{cfg} needs the head as v2.0 and later have it. First convert with {flag('--target', 'v7.0')}."
        )
    if broken := network.non_finite_tensors():
        raise InputError(f"The model's {broken[0]} holds NaN or infinity. Use an earlier epoch.")


def _check_heads(old: Head, new: Head) -> None:
    """Raise unless both heads predict the same columns in the same order."""
    if not new.is_detector or old.columns != new.columns or old.classes_come_last != new.classes_come_last:
        raise RequestError(
            f"The yaml's {class_name(new.module)} predicts other things than the model's {class_name(old.module)}. "
            "Keep the model's head in the yaml. `train.py --weights` can then change it, as no layer is renumbered."
        )


def _complete_config(wanted: Config, old: Network) -> Config:
    """Return the user's yaml with the model's classes and input channels, and its activation unless it names one."""
    config = dict(wanted)
    if old.default_activation != SILU:
        config.setdefault("activation", old.default_activation.yaml_text)
    config["nc"] = old.head.classes
    config["ch"] = old.channels
    config.pop("channels", None)
    if "names" in config:
        config["names"] = old.root.names
    return config


def _settings_of(layer: Block) -> object:
    """Return a value that is equal for two layers that differ in nothing but the values of their tensors."""
    if kind := fully_stock_kind(layer, ignore_activations=True):
        return kind, structure(layer)
    settings = []
    for module in layer.modules():
        attributes = {
            name: value
            for name, value in vars(module).items()
            if type(value) in _PLAIN_TYPES and name not in _INCIDENTAL_ATTRIBUTES
        }
        settings.append((type(module), attributes))
    return settings


def _copy_unlisted_settings(pair: ModulePair) -> None:
    """Give a new module those settings of the old one that no yaml row gives."""
    if has_running_stats(pair.new) and has_running_stats(pair.old):
        pair.new.eps = pair.old.eps
        pair.new.momentum = pair.old.momentum
    if kind_of(pair.new) is kind_of(pair.old) is BottleneckCSP:
        pair.new.act = clone(pair.old.act)


class TransferPlan:
    """Where each layer and tensor of an edited architecture comes from. Planning changes nothing of `weights`.

    Attributes:
        config: The yaml of the result.
        levels: What each of the new head's levels takes from the old head.
        interface: Which anchors the two heads share, and which are added, for comparing the models.
        old_layer_of: The old index of each new layer that has one.
        has_plain_new_modules: Whether an added block has no shortcut, and so starts only close to the identity.
    """

    def __init__(self, weights: Weights, wanted: Config) -> None:
        old = self._old = weights.predicting.clone()  # the EMA, if there is one
        _check_trained_model(old)
        self.config = _complete_config(wanted, old)
        new = self._new = architecture.build_untrained(self.config, architecture.find_repo_parser(old))
        _check_heads(old.head, new.head)
        self.levels = match_levels(old, new, wanted.get("anchors"))
        self.interface = describe_interface(self.levels, old.head)

        image_size = 2 * max(old.size_multiple, new.size_multiple)
        # A channel trace says which convolution produces each channel of each feature map.
        self._old_trace = trace_any_model(old, image_size)
        untrained_trace = trace_any_model(new, image_size)
        self.old_layer_of = match_layers(old, new, self._old_trace, untrained_trace)
        pairs = pair_modules(old, new, self.old_layer_of, self.levels)
        with isolated_run():
            self._prepare_head()
            for pair in pairs:
                _copy_unlisted_settings(pair)
            # Tensors are matched twice. The first pass shows which modules are new, so that they can be initialised.
            # Such a module may scale its input by a constant gain, as a zeroed attention gate halves it. The second
            # pass knows those gains, and divides the consumers' weights by them.
            transferred = TensorMatcher(weights, pairs, self._old_trace, untrained_trace).sources
            gains, identity_norms = identity_init.initialise_new_modules(new, transferred, untrained_trace)
            self._new_trace = trace_any_model(new, image_size, gains)
            matcher = TensorMatcher(weights, pairs, self._old_trace, self._new_trace)
            self._sources = matcher.sources
            self._old_name_of = matcher.old_name_of
            self._load_transferred_tensors()
            identity_init.calibrate_norms(new, self._transferred_norm_channels(), identity_norms)
        self.has_plain_new_modules = bool(identity_norms)

    def _prepare_head(self) -> None:
        """Set the new head's anchors, suppress the added ones by their bias, and match the old head's release."""
        head = self._new.head
        for index, level in enumerate(self.levels):
            head.suppress_anchors(index, level.added_anchors)
        if not head.is_anchored:
            return
        head.set_anchors(torch.stack([level.anchor_sizes for level in self.levels if level.anchor_sizes is not None]))
        self.config["anchors"] = head.yaml_anchors
        if self._old.is_from_file:
            head.match_release_of(self._old.head)

    def _load_transferred_tensors(self) -> None:
        """Copy the old weights into the plan's own new model, so that it can be run to calibrate the new channels."""
        old_state = self._old.root.state_dict()
        new_state = self._new.root.state_dict()
        for name, source in self._sources.items():
            tensor = new_state[name]
            old_tensor = old_state[source.old_name].cpu().to(tensor)
            tensor.copy_(source.arrange(old_tensor) + source.fresh_part(tensor))

    def _transferred_norm_channels(self) -> dict[str, list[int]]:
        """Return, by the name of each BatchNorm, the channels whose statistics come from the old model."""
        channels = {}
        for name, source in self._sources.items():
            module_name, _, attribute = name.rpartition(".")
            if attribute == "running_mean":
                channels[module_name] = source.index_maps[0].new
        return channels

    def _is_unchanged(self, index: int) -> bool:
        """Return whether an old layer can serve as this new one just as it is."""
        if index not in self.old_layer_of:
            return False
        old = self._old.layers[self.old_layer_of[index]]
        new = self._new.layers[index]
        if new is self._new.head.module and (self.interface.anchors or self.has_resized_anchors):
            return False
        if layer_name(old) != layer_name(new) or _settings_of(old) != _settings_of(new):
            return False
        # A head's `anchors` and `anchor_grid` have no source: they were compared above.
        sources = [self._sources.get(f"model.{index}.{name}") for name in new.state_dict() if "anchor" not in name]
        return all(source and source.is_unchanged for source in sources)

    @property
    def has_resized_anchors(self) -> bool:
        """Whether any trained anchor gets another size."""
        return any(level.is_resized for level in self.levels)

    def _has_same_output_channels(self, index: int) -> bool:
        """Return whether a matched layer gives the old one's channels, in their order and at their scale."""
        old = self._old_trace.outputs.get(f"model.{self.old_layer_of[index]}")
        new = self._new_trace.outputs.get(f"model.{index}")
        if not old or not new:  # as for the head, which gives no single feature map
            return True
        channels = align_channels(new, old, self._old_name_of)
        old_width = sum(segment.width for segment in old)
        new_width = sum(segment.width for segment in new)
        are_all_matched = old_width == new_width == len(channels.new)
        return are_all_matched and channels.new == channels.old and set(channels.gains or ()) == {1}

    def _make_tensor(self, make: Maker, name: str, untrained: Tensor, old_state: Mapping[str, Tensor]) -> Tensor:
        """Make the new model's parameter or buffer `name`, from the state of the model or of its EMA."""
        is_parameter = isinstance(untrained, nn.Parameter)
        source = self._sources.get(name)
        if source is None:
            values = untrained.detach().clone()
            values = make.tensor(values, make.exact_dtype) if values.is_floating_point() else make.tensor(values).long()
            return make.parameter(values) if is_parameter else values
        old = old_state[source.old_name]
        if source.is_unchanged:
            return old
        # The new tensor is the old elements in their new places, plus the untrained values of the rest.
        if is_parameter:
            return make.parameter(Derived((old,), source.arrange, source.fresh_part(untrained).to(old)))
        if source.offset:  # a constant is added to the old values, and fp16 would round that sum
            old = make.tensor(old, make.exact_dtype)
        return source.arrange(old) + source.fresh_part(untrained).to(old)

    def _build_layer(self, index: int, make: Maker) -> list[Block]:
        layer = clone(self._new.layers[index])
        old_state = make.network.root.state_dict(keep_vars=True)
        for prefix, module in layer.named_modules(prefix=f"model.{index}"):
            for name, untrained in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
                setattr(module, name, self._make_tensor(make, f"{prefix}.{name}", untrained, old_state))
        is_head = index == len(self._new.layers) - 1
        if is_head:
            layer.stride = layer.stride.to(make.network.head.stride_tensor)
            Head(layer).clear_caches(str(layer.stride.device))
        return [layer]

    @property
    def root_stride(self) -> Tensor:
        """The new model's `stride`: the head's, then any deeper one of the backbone, which images must be padded to."""
        strides = self._new.head.strides
        layer_names = {f"model.{index}" for index in range(len(self._new.layers))}
        deepest = max(stride for name, stride in self._new_trace.input_strides.items() if name in layer_names)
        if deepest > max(strides):
            strides = [*strides, float(deepest)]
        return torch.tensor(strides).to(self._old.head.stride_tensor)

    def plan_layers(self) -> Iterator[PlannedLayer]:
        """Yield the plan for each new layer, for the engine."""
        for index, layer in enumerate(self._new.layers):
            if index in self.old_layer_of:
                old_index = self.old_layer_of[index]
                layer_origin = LayerOrigin(
                    range(old_index, old_index + 1),
                    is_rebuilt=not self._is_unchanged(index),
                    is_comparable=self._has_same_output_channels(index),
                )
            else:
                # An added layer replaces the empty range before the next matched one. The head is always matched.
                next_old_index = self.old_layer_of[min(new for new in self.old_layer_of if new > index)]
                layer_origin = LayerOrigin(range(next_old_index, next_old_index), is_rebuilt=True)
            yield PlannedLayer(layer_origin, layer.f, partial(self._build_layer, index))

    @property
    def substitutes(self) -> dict[int, int]:
        """Map each added layer to the old layer whose output it replaces as some consumer's input, if there is one."""
        head_index = len(self._new.layers) - 1
        substitutes = {}
        for new_index, old_index in self.old_layer_of.items():
            old_inputs = self._old.sources(old_index)
            old_positions: Sequence[int | None] = range(len(old_inputs))
            if new_index == head_index:  # its inputs are matched by stride, not by position
                old_positions = [level.old_level for level in self.levels]
            for new_input, position in zip(self._new.sources(new_index), old_positions, strict=False):
                is_added_layer = new_input >= 0 and new_input not in self.old_layer_of
                if is_added_layer and position is not None and old_inputs[position] >= 0:
                    substitutes[new_input] = old_inputs[position]
        return substitutes

    def _count_transfer(self, index: int) -> LayerTransfer:
        layer = self._new.layers[index]
        old_index = self.old_layer_of.get(index)
        names = [name for name, _ in layer.named_parameters(prefix=f"model.{index}")]
        kept = sum(self._sources[name].element_count for name in names if name in self._sources)
        old_count = 0 if old_index is None else count_parameters(self._old.layers[old_index])
        return LayerTransfer(
            old_index, index, layer_name(layer), kept=kept, new=count_parameters(layer) - kept, dropped=old_count - kept
        )

    def summarise(self) -> Transfer:
        """Count the parameters that are kept, new and dropped, in each layer and in all."""
        rows = [self._count_transfer(index) for index in range(len(self._new.layers))]
        for old_index, layer in enumerate(self._old.layers):
            if old_index not in self.old_layer_of.values():
                rows.append(
                    LayerTransfer(old_index, None, layer_name(layer), kept=0, new=0, dropped=count_parameters(layer))
                )
        return Transfer(
            kept=sum(row.kept for row in rows),
            new=sum(row.new for row in rows),
            dropped=sum(row.dropped for row in rows),
            layers=rows,
        )
