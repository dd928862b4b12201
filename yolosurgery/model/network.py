"""A whole model: its layers, their wiring and widths, and what it predicts."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, nn

from yolosurgery.errors import RequestError, format_layers
from yolosurgery.flags import flag
from yolosurgery.model import trained_size
from yolosurgery.model.copies import clone, wrap_like
from yolosurgery.model.head import Head
from yolosurgery.model.wrappers import wrapper_chain
from yolosurgery.nn.activations import IDENTITY, SILU, Activation
from yolosurgery.nn.block import Block, batch_norm_of, class_path, is_count, layer_blocks
from yolosurgery.nn.class_probes import measured_width, probe_of
from yolosurgery.nn.convs import conv_blocks
from yolosurgery.nn.roots import Model, NormalisingClassifier, normalise_imagenet
from yolosurgery.nn.standin import StandIn, UnwiredRoot
from yolosurgery.nn.stock import (
    Width,
    WidthError,
    as_stock,
    fully_stock_kind,
    kind_of,
    non_stock_parts,
    recognise,
    run_through,
)

IMAGE = -1  # the index that stands for the input image, as the source of the first layer
LUMA = (0.299, 0.587, 0.114)  # the weights of R, G and B with which OpenCV and Pillow make gray
DROP_OPTION_ADVICE = "Leave that option out"
UNKNOWN_MODULE = "unknown"  # the Python module of the empty block that stands for a yaml row that is not stock
MAX_IMAGE_CHANNELS = 4096

_MAX_STEM_CHANNELS = 4  # a layer that takes no more than this probably reads an image
_MIN_SIZE_STEP = 32
_MAX_STRIDE = 1024


class LayerWidths(NamedTuple):
    """The channels of a layer's inputs and of its output. None stands for an unknown number."""

    inputs: list[Width]
    output: Width


class InferredWidth(NamedTuple):
    """The channels of a layer's output, or why its weights do not fit its inputs."""

    width: Width
    mismatch: str | None = None  # a phrase whose subject is the layer


def absolute_sources(raw: int | Sequence[int], index: int) -> list[int]:
    """Return the absolute indices of the layers that the `from` entry of layer `index` names."""
    sources = [raw] if isinstance(raw, int) else raw
    return [source + index if source < 0 else source for source in sources]


def saved_layers(layers: Sequence[Block]) -> list[int]:
    """Return a root's `save` list: the layers whose outputs are read by another reference than -1."""
    saved = []
    for index, layer in enumerate(layers):
        sources = [layer.f] if isinstance(layer.f, int) else layer.f
        saved += [source % index for source in sources if source != -1]
    return sorted(saved)


def class_name_list(names: object) -> list[str] | None:
    """Return class names in index order, from a list or from a dict by index. Return None for anything else."""
    if isinstance(names, dict):
        by_index = {str(index): name for index, name in names.items()}
        if by_index.keys() != set(map(str, range(len(names)))):
            return None
        names = [by_index[str(index)] for index in range(len(names))]
    return [str(name) for name in names] if isinstance(names, list | tuple) else None


def _input_width(layer: Block) -> Width:
    """Return the channels that a layer's weights take, if it is stock."""
    first = layer_blocks(layer)[0]
    block = as_stock(first)
    return block.input_width() if block and fully_stock_kind(first, ignore_activations=True) else None


def _dotted_class_path(module: Block) -> str:
    return ".".join(class_path(module))


def infer_output_width(layer: Block, inputs: list[Width], is_list: bool | None) -> InferredWidth:
    """Work out a layer's output channels from those of its inputs.

    `is_list` says whether the layer is called with a list. It is None where a fork does the wiring, and the layer is
    then taken to get what its kind expects.
    """
    if is_list is None:
        kind = kind_of(layer_blocks(layer)[0])
        is_list = kind.takes_list if kind else False
    try:
        return InferredWidth(run_through(inputs if is_list else inputs[0], layer))
    except WidthError as error:
        return InferredWidth(None, mismatch=str(error))


@dataclass(frozen=True)
class Network:
    """A view of the root module that holds a model's layers. It caches nothing, so it is never stale."""

    root: Block

    @classmethod
    def of(cls, model: Block) -> "Network":
        """Return the network inside any wrappers round a model. Raises InputError if there is none."""
        return cls(wrapper_chain(model)[-1])

    def clone(self) -> "Network":
        """Return a copy with new modules around the same tensors."""
        return Network(clone(self.root))

    @property
    def layers(self) -> list[Block]:
        """The top-level modules, one for each row of the yaml."""
        return list(self.root.model._modules.values())

    @property
    def head(self) -> Head:
        """A view of the last layer."""
        return Head(self.layers[-1])

    # Where it comes from, and how far it is stock.

    @property
    def is_from_file(self) -> bool:
        """Whether it is made of stand-ins, as when read from a file or built from a yaml, and so is not live."""
        return isinstance(self.root, StandIn)

    @property
    def is_ultralytics_model(self) -> bool:
        """Whether its root is of one of the ultralytics package's classes."""
        return class_path(self.root)[0].startswith("ultralytics.")

    @property
    def has_stock_root(self) -> bool:
        """Whether its root is stock, whatever its layers are."""
        return isinstance(as_stock(self.root), Model)

    @property
    def is_wired(self) -> bool:
        """Whether the root feeds each layer from its `f`. A fork's code may also do more, before or after."""
        return self.has_stock_root or probe_of(self.root).is_wired

    @property
    def may_be_renumbered(self) -> bool:
        """Whether layers may be added or removed. A root class that a fork added may refer to them by number."""
        return self.has_stock_root or (self.is_wired and probe_of(self.root).differs_from_stock)

    @property
    def can_run(self) -> bool:
        """Whether it can be run in this process. A file's blocks that are not stock need their own code."""
        return not (self.is_from_file and self.describe_non_stock())

    @property
    def run_advice(self) -> str:
        """The advice to give after refusing a block that is not stock, without a full stop."""
        if not self.is_from_file:
            return DROP_OPTION_ADVICE
        if isinstance(self.root, UnwiredRoot):
            return (
                f"A model that takes two images cannot be checked. If it takes one, pass {flag('--repo')} with its "
                "code's folder"
            )
        if self.is_ultralytics_model:
            return "Load it with ultralytics, and give the live model to our Python API"
        return f"Pass {flag('--repo')} with the folder of its code"

    def describe_non_stock(self, numbers: Sequence[int | str] = ()) -> list[str]:
        """Return a line for each class in the model that is not stock, with the layers that hold it and the reason.

        `numbers` gives the number to show for each layer, if that is not its index.
        """
        lines = []
        if not self.has_stock_root:
            block_or_reason = recognise(self.root)
            reason = block_or_reason if isinstance(block_or_reason, str) else "it is not a root"
            lines.append(f"{_dotted_class_path(self.root)} (the root): {reason}")

        layers_by_problem: dict[tuple[str, str], list[int | str]] = {}
        for number, layer in zip(numbers or range(len(self.layers)), self.layers, strict=True):
            for part, reason in non_stock_parts(layer):
                layers_by_problem.setdefault((_dotted_class_path(part), reason), []).append(number)
        for (name, reason), layer_numbers in layers_by_problem.items():
            distinct_numbers = list(dict.fromkeys(layer_numbers))
            lines.append(f"{name} ({format_layers(distinct_numbers)}): {reason}")
        return lines

    # What it holds.

    @property
    def is_fused(self) -> bool:
        """Whether any of its Convs has its BatchNorm fused."""
        return any(batch_norm_of(conv) is None for conv in conv_blocks(self.root))

    @property
    def yaml_key(self) -> str | None:
        """The name of the attribute that holds the yaml: v1.0 called it `md`, and classifiers have none."""
        return next((key for key in ("yaml", "md") if isinstance(vars(self.root).get(key), dict)), None)

    @property
    def yaml(self) -> dict[Any, Any] | None:
        """The yaml that is embedded in the model, if any."""
        return vars(self.root).get(self.yaml_key or "")

    @property
    def names(self) -> list[str]:
        """The class names, or the classes' indices as text if it records none."""
        return class_name_list(vars(self.root).get("names")) or [str(index) for index in range(self.head.classes or 0)]

    @property
    def default_activation(self) -> Activation:
        """The activation that most of its Convs have, as a yaml would give it, or SiLU if they have none."""
        counts = Counter(
            Activation.of(conv.act).yaml_equivalent for conv in conv_blocks(self.root) if kind_of(conv.act)
        )
        del counts[IDENTITY]
        if not counts:
            return SILU
        activation, _ = counts.most_common(1)[0]
        return activation

    def non_finite_tensors(self) -> list[str]:
        """Return the names of the tensors in its state dict that hold NaN or infinity."""
        return [
            name
            for name, tensor in self.root.state_dict().items()
            # A finite sum rules both out, and is much faster. One that is not finite may only have overflowed.
            if isinstance(tensor, Tensor) and not tensor.sum().isfinite() and not tensor.isfinite().all()
        ]

    def anchor_warnings(self) -> list[str]:
        """Return a note if old and new releases would decode its boxes with different anchors."""
        head = self.head
        anchors = head.anchors
        later_anchors = head.v6_anchors
        if not head.is_anchored or anchors is None or later_anchors is None:
            return []
        if anchors.allclose(later_anchors, rtol=2e-3):
            return []
        return [
            "The file has two sets of anchors that disagree. Releases up to v5.0 decode with `anchor_grid`, as we do; "
            "later ones use `anchors`, and give other boxes. --target makes both the same."
        ]

    # The images that it takes.

    def _root_strides(self) -> list[float]:
        stride = vars(self.root).get("stride")
        return stride.flatten().tolist() if isinstance(stride, Tensor) else []

    @property
    def strides(self) -> list[float]:
        """The stride of each of the head's levels, or else those that the root records."""
        return self.head.strides or self._root_strides()

    @property
    def largest_stride(self) -> float | None:
        """The largest stride of the head or the root. The root's is larger if the backbone goes below every level."""
        plausible_root_strides = [stride for stride in self._root_strides() if 1 <= stride <= _MAX_STRIDE]
        return max([*self.strides, *plausible_root_strides], default=None)

    @property
    def size_multiple(self) -> int:
        """The number that the height and width of its images must be a multiple of."""
        return int(min(max(_MIN_SIZE_STEP, self.largest_stride or 0), _MAX_STRIDE))

    @property
    def trained_size(self) -> int | None:
        """The longest side of the images that it was trained on, if it records that."""
        return trained_size.in_model(self.root)

    @property
    def stems(self) -> list[int]:
        """The indices of the layers that read the image. In a merged model, an Identity hands it to several."""
        if self.is_wired and type(self.layers[0]) is nn.Identity:
            return self.consumers(0) or [0]
        return [0]

    @property
    def channels(self) -> int:
        """The number of channels in its images: as its stem's weights say, or else its yaml, or else 3."""
        from_weights = _input_width(self.layers[self.stems[0]])
        if from_weights:
            return from_weights
        config = self.yaml or {}
        from_yaml = config.get("ch", config.get("channels"))
        return from_yaml if is_count(from_yaml, 1, MAX_IMAGE_CHANNELS) else 3

    @property
    def has_second_stem(self) -> bool:
        """Whether a layer after the first takes as few channels as an image has."""
        widths = map(_input_width, self.layers[1:])
        return any(width and width <= _MAX_STEM_CHANNELS for width in widths)

    @property
    def expects_normalised(self) -> bool:
        """Whether it expects images that were normalised by ImageNet's mean and standard deviation."""
        return self.head.task == "classify" and kind_of(self.root) is not NormalisingClassifier and self.channels == 3

    def normalise_input(self, images: Tensor) -> Tensor:
        """Apply to (batch, channels, height, width) images in 0..1 any normalisation that the model expects."""
        return normalise_imagenet(images) if self.expects_normalised and images.shape[1] == 3 else images

    # Its wiring.

    def check_has_layers(self, numbers: Sequence[int]) -> None:
        """Raise RequestError if any of these layer numbers is too high."""
        for number in numbers:
            if number >= len(self.layers):
                raise RequestError(f"There is no layer {number}. `yolosurgery inspect` lists the layers.")

    def sources(self, index: int) -> list[int]:
        """Return the indices of the layers whose outputs this layer takes. `IMAGE` stands for the image."""
        return absolute_sources(self.layers[index].f, index)

    def consumers(self, index: int) -> list[int]:
        """Return the indices of the layers that take this layer's output."""
        return [later for later in range(index + 1, len(self.layers)) if index in self.sources(later)]

    def input_of(self, index: int, outputs: Mapping[int, Any]) -> Any:
        """Return what a layer is called with, given the outputs of the layers before it."""
        inputs = [outputs[source] for source in self.sources(index)]
        return inputs[0] if isinstance(self.layers[index].f, int) else inputs

    # Its widths.

    def _infer_widths(self, as_built: bool) -> Iterator[tuple[LayerWidths, str | None]]:
        """Yield each layer's widths, with the mismatch if its weights do not fit its inputs."""
        output_widths: dict[int, Width] = {IMAGE: self.channels}
        is_wired = self.is_wired
        trusts_weights = as_built or not self._unknown_rows()
        for index, layer in enumerate(self.layers):
            inputs: list[Width] = [None]
            is_list = None
            if is_wired:
                inputs = [output_widths[source] for source in absolute_sources(layer.f, index)]
                is_list = not isinstance(layer.f, int)
            if inputs == [None] and trusts_weights:
                inputs = [_input_width(layer)]
            inferred = infer_output_width(layer, inputs, is_list)
            output_widths[index] = inferred.width or measured_width(layer, inputs)
            yield LayerWidths(inputs, output_widths[index]), inferred.mismatch

    def widths(self, as_built: bool = False) -> list[LayerWidths]:
        """Return, for each layer, the channels of its inputs and of its output.

        After a block that is not stock, the next layer's weights give the width. In a model built from a yaml, that
        layer was built for a placeholder width, which only `as_built` gives.
        """
        return [widths for widths, _ in self._infer_widths(as_built)]

    def width_mismatches(self) -> list[str]:
        """Return a phrase for each layer whose weights do not fit the width of its input."""
        return [
            f"layer {index} does not fit its input (it {mismatch})"
            for index, (_, mismatch) in enumerate(self._infer_widths(as_built=False))
            if mismatch
        ]

    def _unknown_rows(self) -> set[int]:
        """Return the indices of the empty layers that stand for a yaml's rows that are not stock."""
        return {index for index, layer in enumerate(self.layers) if class_path(layer)[0] == UNKNOWN_MODULE}

    def unsized_layers(self) -> set[int]:
        """Return the layers of a model built from a yaml whose sizes are unknown.

        Those are its rows that are not stock, and the layers with weights that take an unknown width from them.
        """
        unsized = self._unknown_rows()
        if not unsized:
            return unsized
        for index, (layer, widths) in enumerate(zip(self.layers, self.widths(), strict=True)):
            if None in widths.inputs and list(layer.parameters()):
                unsized.add(index)
        return unsized


def copy_with_tensors(network: Network, tensors: Mapping[str, Tensor]) -> Network:
    """Return a copy that has these values in its state dict, each cast to the dtype of the tensor that it replaces."""
    state = network.root.state_dict(keep_vars=True)
    new_values = {tensor: tensors[name] for name, tensor in state.items() if name in tensors}

    def replace_tensor(tensor: Tensor) -> Tensor:
        return wrap_like(tensor, new_values[tensor].to(tensor)) if tensor in new_values else tensor

    return Network(clone(network.root, replace_tensor))
