"""What every format's writer has in common."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, ClassVar

import yaml
from torch import Tensor

from yolosurgery.backends.formats import open_graph
from yolosurgery.backends.graph_history import graph_digest
from yolosurgery.backends.graph_metadata import to_raw_metadata
from yolosurgery.backends.graph_runner import GraphRunner, Overrides
from yolosurgery.backends.onnx_graph import layer_of
from yolosurgery.data import probes
from yolosurgery.deploy import side_files
from yolosurgery.deploy.destination import Destination
from yolosurgery.deploy.onnx_writer import graph_metadata
from yolosurgery.deploy.presets import PreparedModel
from yolosurgery.errors import RequestError
from yolosurgery.flags import flag
from yolosurgery.model import history
from yolosurgery.options import ExportOptions
from yolosurgery.results import NmsSettings
from yolosurgery.safety.staging import Staging

# Takes the number of one of the graph's layers, or None for an operator in no layer, and says whether to quantise it.
LayerFilter = Callable[[int | None], bool]


class Writer:
    """Writes one model into a staging folder.

    Call `write`; or for INT8, `calibrate` and then `write_int8`. Then call `add_nms` if the model is to end in NMS.
    Once the file has passed, `record_history` adds that to its metadata.
    """

    # Whether `write_int8` takes so little time that each layer can be tried alone, to find those that cost most.
    requantises_quickly: ClassVar[bool] = False

    def __init__(
        self, model: Any, prepared: PreparedModel, options: ExportOptions, destination: Destination, staging: Staging
    ) -> None:
        """`model` is the `onnx.ModelProto` that was traced from `prepared`."""
        self.model = model
        self.network = prepared.network
        self.config = replace(prepared.config, nms=None)  # until `add_nms`
        self.options = options
        self.destination = destination
        self.staging = staging
        self.path = staging.path_for(destination.graph)
        self.notes: list[str] = []  # for the report, on the file that was last written
        self._yaml_entries: dict[str, Any] = {}

    @classmethod
    def require_packages(cls, options: ExportOptions) -> None:
        """Raise RequestError with the command to install whatever this export needs and lacks."""
        raise NotImplementedError

    def write(self) -> None:
        """Write the model in floats."""
        raise NotImplementedError

    def calibrate(self, images: Iterable[Tensor]) -> None:
        """Measure what INT8 needs to know. Each image is a batch of one, as RGB in 0..1."""
        raise NotImplementedError

    def write_int8(self, takes_layer: LayerFilter) -> None:
        """Write the model with these layers quantised, in place of any that was written before."""
        raise NotImplementedError

    def add_nms(self, settings: NmsSettings) -> None:
        """Write the model again, as `write` or `write_int8` last did, but ending in NMS."""
        self.config = replace(self.config, nms=settings)
        self._write_with_nms(settings)

    def _write_with_nms(self, settings: NmsSettings) -> None:
        raise NotImplementedError

    def record_history(self, steps: history.History) -> str:
        """Add a history to the written file's metadata, and return its text. The verified graph stays as it is."""
        digest = graph_digest(self.path)
        text = history.encode(steps, digest)
        self._store_history(text)
        assert graph_digest(self.path, text) == digest
        return text

    def _store_history(self, text: str) -> None:
        """Store it in the yamls. A format that holds its metadata in the file itself overrides this."""
        self.write_yamls(**self._yaml_entries, **{history.KEY: text})

    @property
    def quantisable_layers(self) -> list[int]:
        """The numbers of the graph's layers that have weights to quantise."""
        layers = {layer_of(node) for node in self.model.graph.node if node.op_type == "Conv"}
        return sorted(layer for layer in layers if layer is not None)

    def open(self) -> GraphRunner:
        """Open what was written in its own runtime, under the name that it will have."""
        graph = open_graph(self.path, overrides=Overrides(display_path=self.destination.graph, is_our_own=True))
        graph.is_our_own = True
        return graph

    def close(self) -> None:
        """Release any process or files that the writer holds."""

    # For subclasses

    @property
    def metadata(self) -> dict[str, Any]:
        """The metadata of what is being written, with the types that YOLOv5 and ultralytics expect outside ONNX."""
        return graph_metadata(self.network, self.config)

    @property
    def raw_metadata(self) -> dict[str, str]:
        """The same as text."""
        return to_raw_metadata(self.metadata)

    @property
    def channels(self) -> int:
        """The number of channels that the graph takes."""
        return self.config.pixels.channels_for(self.network.channels)

    def full_range_image(self) -> Tensor:
        """Return an image that spans black to white."""
        return probes.make_noise(1, self.network.channels, *self.config.size).round()

    def write_yamls(self, **entries: Any) -> None:
        """Write the metadata, and any more entries, as each yaml that the destination has."""
        self._yaml_entries = entries
        text = side_files.YAML_HEADER + yaml.safe_dump({**self.metadata, **entries}, sort_keys=False)
        for path in self.destination.yamls:
            self.staging.path_for(path).write_text(side_files.add_checksum(text), encoding="ascii", newline="\n")

    def unsupported(self, operator: object, route: str) -> RequestError:
        """Return the error for an operator that this format's converter lacks. `route` says what to do instead."""
        head = self.network.head
        if head.fork_probe and not self.config.raw:
            route = f"If that is in the head's own decoding, pass {flag('--raw-heads', True)}. {route}"
        return RequestError(
            f"{self.destination.graph} cannot be written: the model has the operator {operator}. {route}"
        )
