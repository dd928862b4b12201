"""A whole model: its layers, their wiring and widths, and what it predicts."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from yolosurgery.errors import RequestError, layer_list
from yolosurgery.flags import flag
from yolosurgery.model import trained_size
from yolosurgery.model.copies import clone, like
from yolosurgery.model.head import Head
from yolosurgery.model.wrappers import holders
from yolosurgery.nn.activations import IDENTITY, SILU, Activation
from yolosurgery.nn.block import Block, class_path, is_count, members, norm_of
from yolosurgery.nn.class_probes import measured_width, probe_of
from yolosurgery.nn.convs import conv_blocks
from yolosurgery.nn.roots import Model, NormalisingClassifier, imagenet_normalised
from yolosurgery.nn.standin import StandIn, Unwired
from yolosurgery.nn.stock import Width, WidthError, as_stock, foreign_parts, kind_of, recognise, stock_kind, through

IMAGE = -1  # where the first layer's input comes from
LUMA = (0.299, 0.587, 0.114)  # as OpenCV and Pillow make gray
LEAVE_IT_OUT = "Leave that option out"
UNKNOWN_HOME = "unknown"  # of the empty block that stands for a yaml row that is not stock


def absolute(raw: int | Sequence[int], index: int) -> list[int]:
    """The absolute indices in a `from` entry of layer `index`."""
    return [source + index if source < 0 else source for source in ([raw] if isinstance(raw, int) else raw)]


def saved_layers(layers: Sequence[Block]) -> list[int]:
    origins = [[layer.f] if isinstance(layer.f, int) else layer.f for layer in layers]
    return sorted(source % index for index, origin in enumerate(origins) for source in origin if source != -1)


def listed_names(names: object) -> list[str] | None:
    """Class names in index order, from the list or the dict that holds them."""
    if isinstance(names, dict):
        by_index = {str(index): name for index, name in names.items()}
        if by_index.keys() != set(map(str, range(len(names)))):
            return None
        names = [by_index[str(index)] for index in range(len(names))]
    return [str(name) for name in names] if isinstance(names, list | tuple) else None


def _width_in(layer: Block) -> Width:
    block = as_stock(first := members(layer)[0])
    return block.input_width() if block and stock_kind(first, but_activations=True) else None


def output_width(layer: Block, inputs: list[Width], is_list: bool | None) -> tuple[Width, str | None]:
    """The channels that a layer gives, or what does not fit. `is_list` is None where a fork does the wiring."""
    if is_list is None:
        is_list = kind.takes_list if (kind := kind_of(members(layer)[0])) else False
    try:
        return through(inputs if is_list else inputs[0], layer), None
    except WidthError as error:
        return None, str(error)


@dataclass(frozen=True)
class Network:
    """A view of the root module that holds a model's layers. It keeps nothing of its own, so it is never stale."""

    root: Block

    @classmethod
    def of(cls, model: Block) -> "Network":
        return cls(holders(model)[-1])

    def clone(self) -> "Network":
        return Network(clone(self.root))

    @property
    def layers(self) -> list[Block]:
        return list(self.root.model._modules.values())

    @property
    def head(self) -> Head:
        return Head(self.layers[-1])

    @property
    def is_wired(self) -> bool:
        """Whether the root feeds each layer from its `f`. Its own code may also do more, before or after."""
        return self.has_stock_root or probe_of(self.root).is_wired

    @property
    def may_be_renumbered(self) -> bool:
        """A root class of a fork's own may know its layers by number."""
        return self.has_stock_root or (self.is_wired and probe_of(self.root).differs)

    @property
    def has_stock_root(self) -> bool:
        return isinstance(as_stock(self.root), Model)

    @property
    def can_run(self) -> bool:
        """A file's blocks that are not stock run only in their own code."""
        return not (self.is_from_file and self.unknown_parts())

    @property
    def is_from_file(self) -> bool:
        return isinstance(self.root, StandIn)

    @property
    def way_to_run(self) -> str:
        """What to say after refusing a block that is not stock."""
        if not self.is_from_file:
            return LEAVE_IT_OUT
        if isinstance(self.root, Unwired):
            return (
                f"A model that takes two images cannot be checked. If it takes one, pass {flag('--repo')} with its "
                "code's folder"
            )
        if self.is_ultralytics_own:
            return "Load it with ultralytics, and give the live model to our Python API"
        return f"Pass {flag('--repo')} with the folder of its code"

    @property
    def is_ultralytics_own(self) -> bool:
        return class_path(self.root)[0].startswith("ultralytics.")

    @property
    def is_fused(self) -> bool:
        return any(norm_of(conv) is None for conv in conv_blocks(self.root))

    @property
    def yaml_key(self) -> str | None:
        """The attribute that holds the yaml: v1.0 called it `md`, and classifiers have none."""
        return next((key for key in ("yaml", "md") if isinstance(vars(self.root).get(key), dict)), None)

    @property
    def yaml(self) -> dict[Any, Any] | None:
        return vars(self.root).get(self.yaml_key or "")

    @property
    def names(self) -> list[str]:
        return listed_names(vars(self.root).get("names")) or [str(index) for index in range(self.head.classes or 0)]

    @property
    def strides(self) -> list[float]:
        stride = vars(self.root).get("stride")
        return self.head.strides or (stride.flatten().tolist() if isinstance(stride, Tensor) else [])

    @property
    def largest_stride(self) -> float | None:
        """The root's may be larger than the head's, where the backbone goes deeper than any level."""
        stride = vars(self.root).get("stride")
        of_root = stride.flatten().tolist() if isinstance(stride, Tensor) else []
        return max([*self.strides, *(stride for stride in of_root if 1 <= stride <= 1024)], default=None)

    @property
    def size_step(self) -> int:
        """What the sides of its images are a multiple of."""
        return int(min(max(32, self.largest_stride or 0), 1024))

    @property
    def trained_size(self) -> int | None:
        """The longest side of the images that it was trained on, if it records that."""
        return trained_size.of_root(self.root)

    @property
    def stems(self) -> list[int]:
        """The layers that read the image. In a merged model, an Identity hands it to several."""
        return (self.is_wired and type(self.layers[0]) is nn.Identity and self.readers(0)) or [0]

    @property
    def channels(self) -> int:
        """Of its images."""
        config = self.yaml or {}
        written = config.get("ch", config.get("channels"))
        return _width_in(self.layers[self.stems[0]]) or (written if is_count(written, 1, 4096) else 3)

    @property
    def has_second_stem(self) -> bool:
        """Whether a later layer takes as few channels as an image has."""
        return any((_width_in(layer) or 5) <= 4 for layer in self.layers[1:])

    @property
    def usual_activation(self) -> Activation:
        found = Counter(Activation.of(conv.act).in_yaml for conv in conv_blocks(self.root) if kind_of(conv.act))
        del found[IDENTITY]
        return found.most_common(1)[0][0] if found else SILU

    @property
    def is_fed_normalised(self) -> bool:
        return self.head.task == "classify" and kind_of(self.root) is not NormalisingClassifier and self.channels == 3

    def as_fed(self, images: Tensor) -> Tensor:
        """Images in 0..1, as this model's own pipeline hands them to it."""
        return imagenet_normalised(images) if self.is_fed_normalised and images.shape[1] == 3 else images

    def check_has_layers(self, numbers: Sequence[int]) -> None:
        if missing := [number for number in numbers if number >= len(self.layers)]:
            raise RequestError(f"There is no layer {missing[0]}. `yolosurgery inspect` lists the layers.")

    def sources(self, index: int) -> list[int]:
        return absolute(self.layers[index].f, index)

    def input_of(self, index: int, outputs: Mapping[int, Any]) -> Any:
        """What a layer is called with, given the outputs of those before it."""
        inputs = [outputs[source] for source in self.sources(index)]
        return inputs[0] if isinstance(self.layers[index].f, int) else inputs

    def readers(self, index: int) -> list[int]:
        return [later for later in range(index + 1, len(self.layers)) if index in self.sources(later)]

    def _traced(self, as_built: bool) -> Iterator[tuple[list[Width], Width, str | None]]:
        produced: dict[int, Width] = {IMAGE: self.channels}
        is_wired, weights_tell = self.is_wired, as_built or not self._unknown_rows()
        for index, layer in enumerate(self.layers):
            inputs: list[Width] = [produced[source] for source in absolute(layer.f, index)] if is_wired else [None]
            if inputs == [None] and weights_tell:
                inputs = [_width_in(layer)]
            produced[index], misfit = output_width(layer, inputs, not isinstance(layer.f, int) if is_wired else None)
            produced[index] = produced[index] or measured_width(layer, inputs)
            yield inputs, produced[index], misfit

    def widths(self, as_built: bool = False) -> list[tuple[list[Width], Width]]:
        """For each layer, the channels of each input and of the output.

        After a block that is not stock, the next layer's weights tell. In a yaml, that layer was built for a
        made-up width, which only `as_built` gives.
        """
        return [(inputs, output) for inputs, output, _ in self._traced(as_built)]

    def misfits(self) -> list[str]:
        """A phrase for each layer whose weights do not fit what it is given."""
        traced = enumerate(self._traced(as_built=False))
        return [f"layer {index} does not fit its input (it {misfit})" for index, (_, _, misfit) in traced if misfit]

    def _unknown_rows(self) -> set[int]:
        return {index for index, layer in enumerate(self.layers) if class_path(layer)[0] == UNKNOWN_HOME}

    def unsized_layers(self) -> set[int]:
        """Those of a yaml whose sizes are unknown: its rows that are not stock, and the weights that read those."""
        unknown = self._unknown_rows()
        each = enumerate(zip(self.layers, self.widths(), strict=True)) if unknown else ()
        return unknown | {index for index, (layer, (inputs, _)) in each if None in inputs and list(layer.parameters())}

    def unknown_parts(self, numbers: Sequence[int | str] = ()) -> list[str]:
        """One line for each class in the model that is not stock, with the `numbers` of the layers that hold it."""
        lines = []
        if not self.has_stock_root:
            reason = found if isinstance(found := recognise(self.root), str) else "it is not a root"
            lines.append(f"{'.'.join(class_path(self.root))} (the root): {reason}")
        places: dict[tuple[str, str], dict[int | str, None]] = {}
        for index, layer in zip(numbers or range(len(self.layers)), self.layers, strict=True):
            for part, reason in foreign_parts(layer):
                places.setdefault((".".join(class_path(part)), reason), {})[index] = None
        return lines + [f"{name} ({layer_list(list(layers))}): {reason}" for (name, reason), layers in places.items()]

    def broken_tensors(self) -> list[str]:
        """The names of those that hold NaN or infinity."""
        return [
            name
            for name, tensor in self.root.state_dict().items()
            if isinstance(tensor, Tensor) and not tensor.isfinite().all()
        ]

    def anchor_warnings(self) -> list[str]:
        head = self.head
        own, later = head.anchors, head.later_anchors
        if not head.is_anchored or own is None or later is None or own.allclose(later, rtol=2e-3):
            return []
        return [
            "The file has two sets of anchors that disagree. Releases up to v5.0 decode with `anchor_grid`, as we do; "
            "later ones use `anchors`, and give other boxes. --target makes both the same."
        ]


def with_tensors(network: Network, tensors: Mapping[str, Tensor]) -> Network:
    """Return a copy that has these values in its state dict, rounded as its own are."""
    new = {tensor: tensors[name] for name, tensor in network.root.state_dict(keep_vars=True).items() if name in tensors}
    return Network(clone(network.root, lambda t: like(t, new[t].to(t)) if t in new else t))
