"""Where an export goes: the format that the output's name chooses, and the files that make up the model."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from yolosurgery.errors import OutputError, RequestError, format_names
from yolosurgery.safety import files
from yolosurgery.safety.files import PathLike
from yolosurgery.targets.file_formats import FILE_FORMATS, FileFormat

_FOLDER_METADATA = "metadata.yaml"  # where ultralytics looks
_PACKAGE_MANIFEST = "Manifest.json"  # in every .mlpackage


@dataclass(frozen=True)
class Destination:
    """The paths of one exported model."""

    format: FileFormat
    graph: Path  # the file that a runtime is given
    folder: Path | None = None  # if the user named an exporter's folder, such as best_openvino_model/

    @classmethod
    def from_name(cls, output: PathLike) -> "Destination":
        """Choose the format by the end of the output's name. Raises RequestError if it names none."""
        path = Path(output)
        for file_format in FILE_FORMATS:
            if path.suffix.lower() == file_format.suffix:
                return cls(file_format, path)
            if file_format.folder and path.name.endswith(file_format.folder[0]):
                ending, graph_name = file_format.folder
                return cls(file_format, path / graph_name.format(stem=path.name.removesuffix(ending) or "model"), path)
        endings = [each.suffix for each in FILE_FORMATS] + [each.folder[0] for each in FILE_FORMATS if each.folder]
        raise RequestError(
            f"The name {output} does not say which format to write. End it in one of {', '.join(endings)}."
        )

    @property
    def weights(self) -> Path | None:
        """The .bin beside the graph, if the format has one."""
        return self.graph.with_suffix(".bin") if self.format.has_companions else None

    @property
    def yamls(self) -> list[Path]:
        """The yamls that hold the metadata: YOLOv5's, which is named after the graph, and in a folder ultralytics'."""
        is_read_by_yolov5 = self.format.has_companions and not (self.folder and self.format.name == "ncnn")
        paths = [self.graph.with_suffix(".yaml")] if is_read_by_yolov5 else []
        return [*paths, self.folder / _FOLDER_METADATA] if self.folder else paths

    @property
    def paths(self) -> list[Path]:
        """The files that make up the model, with the graph last."""
        return [path for path in (self.weights, *self.yamls, self.graph) if path]

    def protected(self, side_files: Sequence[Path]) -> list[Path]:
        """Return the files that the user did not name, so that only our own unedited ones may be replaced."""
        return list(side_files) if self.folder else [*side_files, *self.yamls]

    def check(self, side_files: Sequence[Path], force: bool, inputs: Sequence[PathLike], also: Sequence[str]) -> None:
        """Refuse paths that cannot be written, or that exist without `force`.

        `side_files` will be written too, and `also` describes anything else that would be replaced.
        """
        if self.folder and not os.path.isdir(self.folder):
            files.check_destination(self.folder, force=False)
            files.check_destinations([], force, inputs, also)
            return
        paths = [*reversed(self.paths), *side_files]
        if (self.graph / _PACKAGE_MANIFEST).is_file():  # an earlier .mlpackage, which is a folder
            paths.remove(self.graph)
            also = [str(self.graph), *also]
        files.check_destinations(paths, force, inputs, also)

    def check_no_other_model_is_hit(self) -> None:
        """Refuse to spoil another model, by replacing its weights or by putting a second graph in its folder."""
        if self.folder and os.path.isdir(self.folder):
            others = [
                path.name
                for path in sorted(self.folder.iterdir())
                if path != self.graph and files.is_exported_model(path)
            ]
            if others:
                raise OutputError(
                    f"{self.folder} already holds {format_names(others)}, and programs load the first model that they "
                    "find there. Delete that, or choose another folder."
                )
        if not self.weights or not os.path.lexists(self.weights):
            return
        # OpenVINO and ncnn both keep their weights in a .bin of the graph's name.
        siblings = [self.graph.with_suffix(each.suffix) for each in FILE_FORMATS if each.has_companions]
        owners = [path for path in siblings if path.suffix != self.format.suffix and os.path.lexists(path)]
        if owners or not os.path.lexists(self.graph):
            assert self.format.folder
            owner = f"holds the weights of {owners[0]}" if owners else f"is there without a {self.graph.name}"
            folder = self.graph.with_name(self.graph.stem + self.format.folder[0])
            raise OutputError(
                f"{self.weights} {owner}, and this export would overwrite it. Choose another name, such as {folder}."
            )
