"""What each command returns. The CLI prints these objects, and `--json` is their `to_json()` (docs/reports.md)."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any, ClassVar, Literal

from yolosurgery.safety.files import PathLike, sha256
from yolosurgery.version import __version__

FORMAT_VERSION = 1
Task = Literal["detect", "segment", "classify", "unknown"]
Subject = Literal["model", "EMA"]
Aspect = Literal["bias", "local bias", "scale", "noise", "mix-up"]
Precision = Literal["fp32", "fp16", "int8"]
Verdict = Literal["PASS", "PASS (blocks only)", "PASS (accuracy only)", "RECOVERED", "CHANGED", "DONE", "FAIL"]
Format = Literal["checkpoint", "live", "onnx", "tflite", "openvino", "ncnn", "callable", "tensors"]


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


@dataclass(frozen=True)
class Document:
    kind: ClassVar[str]

    def to_json(self) -> dict[str, Any]:
        heading = {"format_version": FORMAT_VERSION, "tool_version": __version__, "kind": self.kind}
        return heading | _finite(asdict(self))

    def __repr__(self) -> str:
        """What the command prints."""
        from yolosurgery.report.terminal import as_text

        return as_text(self)


@dataclass(frozen=True, repr=False)
class Judged(Document):
    """A report with a verdict: the word in capitals that the command prints last."""

    verdict: Verdict = field(init=False)
    passed: bool

    def __post_init__(self) -> None:
        object.__setattr__(self, "verdict", self._kind_of_pass() if self.passed else "FAIL")

    def _kind_of_pass(self) -> Verdict:
        return "PASS"


@dataclass(frozen=True)
class Failure(Document):
    kind = "error"
    error: str
    message: str


@dataclass(frozen=True)
class FileInfo:
    path: str
    sha256: str

    @classmethod
    def of(cls, path: PathLike, stored_at: PathLike | None = None) -> "FileInfo":
        return cls(str(path), sha256(stored_at or path))


@dataclass(frozen=True)
class Cost:
    parameters: int | None  # None in a yaml whose rows that are not stock hide them
    fused_parameters: int | None
    multiply_adds: int | None  # for one 640-pixel image; None if a block that is not stock hides the shapes


@dataclass(frozen=True)
class BlockInfo:
    name: str
    channels_in: int | None
    channels_out: int | None
    parameters: int | None


@dataclass(frozen=True)
class Measure:
    """One kind of output, compared over every input."""

    name: str
    worst: float
    mean: float
    tolerance: float | None  # None where the figure is reported but does not decide
    unit: str = ""
    subject: Subject = "model"

    @property
    def passed(self) -> bool:
        return math.isfinite(self.worst) and (self.tolerance is None or self.worst <= self.tolerance)


@dataclass(frozen=True)
class Statistic:
    """One figure of how B departs from A, over all the candidates of every image."""

    scope: str  # "model"; "head" where A's head was given B's features; else which further outputs
    name: str  # the kind of output
    aspect: Aspect
    value: float
    limit: float
    unit: str
    where: str  # the column, level or anchor that is worst

    @property
    def passed(self) -> bool:
        return abs(self.value) <= self.limit


@dataclass(frozen=True)
class LayerDifference:
    """The largest difference at one layer's output, relative to the largest value there."""

    layer: int
    other_layer: int
    name: str
    error: float
    rewritten: bool = False


@dataclass(frozen=True)
class Parity:
    passed: bool
    failure: str | None
    whole_model: bool  # False if only the rewritten blocks could be compared
    limitation: str | None  # why
    inputs: str
    precision: Literal["fp32", "fp64"]  # fp64 if the original's own fp32 rounding was already near the tolerances
    outputs: list[Measure]
    layers: list[LayerDifference]
    layer_tolerance: float


@dataclass(frozen=True)
class Change:
    option: str
    exact: bool
    layers: list[int]  # as numbered in the input
    before: str
    after: str
    blocks_before: list[BlockInfo] = field(default_factory=list)
    blocks_after: list[BlockInfo] = field(default_factory=list)
    cost_before: Cost | None = None
    cost_after: Cost | None = None


@dataclass(frozen=True)
class LayerWidths:
    """A pruned layer's widths: its output's, then any others that its row sets."""

    layer: int
    name: str
    before: list[int]
    after: list[int]


@dataclass(frozen=True)
class LayerTransfer:
    """Counts of parameters."""

    old_layer: int | None  # None for one that was added
    new_layer: int | None  # None for one that was dropped
    name: str
    kept: int
    new: int
    dropped: int


@dataclass(frozen=True)
class Transfer:
    """What --cfg did with the parameters."""

    kept: int
    new: int
    dropped: int
    layers: list[LayerTransfer]


@dataclass(frozen=True, repr=False)
class Conversion(Judged):
    kind = "conversion"
    source: FileInfo | None  # None for a live model
    output: FileInfo | None  # None for a live model, and when nothing was written
    changes: list[Change]
    notes: list[str]
    unknown_blocks: list[str]
    cost_before: Cost
    cost_after: Cost
    parity: Parity | None  # None for a yaml, which has no weights
    lossy_difference: list[Measure] = field(default_factory=list)
    repo_parity: Parity | None = None
    widths: list[LayerWidths] = field(default_factory=list)
    recovery: "Recovery | None" = None
    layer_map: list[list[int]] = field(default_factory=list)  # for each old layer, the new ones that it became
    transfer: "Transfer | None" = None

    @property
    def failure(self) -> str | None:
        return next((c.failure for c in (self.parity, self.repo_parity, self.recovery) if c and c.failure), None)

    def _kind_of_pass(self) -> Verdict:
        if self.parity is None:
            return "DONE"
        if self.recovery:
            return "CHANGED" if self.recovery.shortfalls else "RECOVERED"
        if any(not change.exact for change in self.changes):
            return "CHANGED"
        if self.transfer and not self.transfer.layers:  # a state dict has no original to compare with
            return "DONE"
        is_whole = any(parity and parity.whole_model for parity in (self.parity, self.repo_parity))
        return "PASS" if is_whole else "PASS (blocks only)"


@dataclass(frozen=True)
class MergedSource:
    source: FileInfo
    classes: list[int | None]  # for each of its own, the merged model's; None if --shared-classes first dropped it
    layer_map: list[list[int]]
    shared_layers: list[int]  # by its own numbers: those that an earlier source has too
    cost: Cost
    parity: Parity


@dataclass(frozen=True, repr=False)
class Merge(Judged):
    kind = "merge"
    sources: list[MergedSource]
    output: FileInfo | None  # None when nothing was written
    names: list[str]
    cost: Cost
    saved: Cost  # by the shared layers
    notes: list[str]

    @property
    def failure(self) -> str | None:
        return next((f"For {s.source.path}: {s.parity.failure}" for s in self.sources if s.parity.failure), None)


@dataclass(frozen=True)
class LayerInfo:
    index: int
    inputs: list[int]
    block: BlockInfo
    stock: bool
    multiply_adds: int | None


@dataclass(frozen=True)
class RewriteStatus:
    option: str
    status: Literal["applies", "already", "no"]
    layers: list[int]
    detail: str


@dataclass(frozen=True)
class Obstacle:
    construct: str
    layers: list[int]
    remedy: str
    rejected_by: list[str]
    slows: list[str]


@dataclass(frozen=True, repr=False)
class Inspection(Document):
    kind = "inspection"
    source: FileInfo
    release: str
    task: Task
    names: list[str]
    input_channels: int
    precision: list[str]
    fused: bool
    strides: list[float]
    anchors: list[list[float]] | None  # in pixels, one list for each level
    yaml_anchors: list[list[float]] | None  # only when they disagree with `anchors`
    training_state: list[str]
    layers: list[LayerInfo]
    cost: Cost
    unknown_blocks: list[str]
    rewrites: list[RewriteStatus]
    deployment: list[Obstacle]
    notes: list[str]
    oldest_torch: str | None = None  # that loads the file
    trained_imgsz: int | None = None


@dataclass(frozen=True)
class TensorInfo:
    name: str
    shape: list[int | None]  # None where a size is free
    dtype: str
    scale: float | None = None  # of a quantised one
    zero_point: int | None = None


@dataclass(frozen=True, repr=False)
class GraphInspection(Document):
    kind = "graph"
    source: FileInfo
    format: Format
    precision: Precision
    inputs: list[TensorInfo]
    outputs: list[TensorInfo]
    input: list[str]  # the words of --input, as recorded
    layout: str
    metadata: dict[str, str]
    operators: dict[str, int]
    notes: list[str]
    opset: int | None = None  # these two are ONNX's
    ir_version: int | None = None


@dataclass(frozen=True)
class ModelInfo:
    path: str
    sha256: str | None  # None for a live model, a callable and a folder
    format: Format
    precision: Precision
    detail: str
    layout: str = ""  # how its outputs were read


@dataclass(frozen=True)
class MetadataCheck:
    name: str
    same: bool | None  # None if one side does not record it
    detail: str


@dataclass
class DetectionCounts:
    matched: int = 0
    lost: int = 0
    gained: int = 0
    relabelled: int = 0
    borderline: int = 0  # on one side only, but by no more than rounding; these count as neither lost nor gained

    @property
    def changed(self) -> int:
        return self.lost + self.gained + self.relabelled


@dataclass(frozen=True)
class ImageResult:
    path: str
    counts: DetectionCounts
    score_error: float


@dataclass(frozen=True)
class Detections:
    counts: DetectionCounts
    allowed_changes: int
    worst_images: list[ImageResult]


@dataclass(frozen=True)
class MapComparison:
    """mAP of A, of B, and B's minus A's."""

    a: float
    b: float
    difference: float


@dataclass(frozen=True)
class ClassAccuracy:
    name: str
    instances: int
    map50: MapComparison
    map50_95: MapComparison


@dataclass(frozen=True)
class Accuracy:
    overall: ClassAccuracy
    classes: list[ClassAccuracy]
    max_drop: float
    sources: list[str] = field(default_factory=list)  # the folders or lists that the images came from
    image_size_a: list[int] = field(default_factory=list)  # the height and width that each was scored at
    image_size_b: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class SkippedImage:
    path: str
    reason: str


@dataclass(frozen=True)
class Agreement:
    """Of a lossy model with its original, on photos that it did not learn from."""

    score: float  # from 0 to 1
    counts: DetectionCounts


@dataclass(frozen=True)
class ClassEstimate:
    name: str
    instances: int  # that the original finds, in the held-out photos and in a sample of the others
    kept: float  # the AP50 against those; for a classifier, the share of the same answers


@dataclass(frozen=True)
class AccuracyEstimate:
    """The share of the original's accuracy that a lossy model keeps, estimated with no labels."""

    kept: float
    at_least: float  # after a margin for the number of photos
    classes: list[ClassEstimate]


@dataclass(frozen=True)
class CurvePoint:
    step: int  # 0 is the refit alone
    score: float


@dataclass(frozen=True)
class Recovery:
    sources: list[str]
    photos: int  # that it learned from
    held_out: int
    skipped_images: list[SkippedImage]
    image_size: list[int]
    batch: int
    seed: int
    device: str
    arithmetic: str
    steps: int
    planned_steps: int  # more than `steps` if it was stopped early
    best_step: int | None  # whose weights were kept; None if none did better than `before`
    curve: list[CurvePoint]
    before: Agreement
    after: Agreement
    accuracy: Accuracy | None
    failure: str | None
    estimate: AccuracyEstimate
    shortfalls: list[str] = field(default_factory=list)  # why it does not count as recovered
    remedies: list[str] = field(default_factory=list)  # what would help


@dataclass(frozen=True, repr=False)
class Verification(Judged):
    kind = "verification"
    failures: list[str]
    likely_cause: str | None
    a: ModelInfo
    b: ModelInfo
    precision: Precision  # the coarser of the two sides, which chose the default tolerances
    image_size: list[int]
    images: int
    skipped_images: list[SkippedImage]
    metadata: list[MetadataCheck]
    outputs: list[Measure]
    layers: list[LayerDifference]
    layer_tolerance: float | None
    first_divergence: LayerDifference | None
    changes: list[Change]
    detections: Detections | None
    accuracy: Accuracy | None
    notes: list[str]
    statistics: list[Statistic] = field(default_factory=list)  # below fp32
    views: int = 0  # crops of the images, added for the statistics
    accuracy_only: bool = False  # then `passed` does not say that they are the same model
    scope: str | None = None  # such as "for gray images", if they were compared only in part
    accuracy_at_trained_size: Accuracy | None = None  # B against A at its trained size, if `image_size` is another

    def _kind_of_pass(self) -> Verdict:
        return "PASS (accuracy only)" if self.accuracy_only else "PASS"


@dataclass(frozen=True)
class Choice:
    what: str
    why: str


@dataclass(frozen=True)
class NextStep:
    purpose: str
    language: Literal["sh", "python"]
    code: str


@dataclass(frozen=True)
class ToolchainPlan:
    name: str
    choices: list[Choice]
    next_steps: list[NextStep]


@dataclass(frozen=True)
class LayerLoss:
    layer: int
    name: str
    agreement: float  # with this layer alone in INT8


@dataclass(frozen=True)
class Quantisation:
    images: int  # that it was calibrated on
    float_layers: list[int]
    agreement: float | None  # None if the model finds nothing in the images
    costliest: list[LayerLoss]  # only when it loses too much
    held_out: bool = True  # whether `agreement` is from images that it was not calibrated on


@dataclass(frozen=True)
class Calibration:
    folder: str
    list_file: str
    images: int
    skipped_images: list[SkippedImage]


@dataclass(frozen=True, repr=False)
class Export(Judged):
    kind = "export"
    source: FileInfo
    output: FileInfo | None  # None when nothing was written
    sidecar: FileInfo | None
    opset: int
    inputs: dict[str, list[int | str]]
    outputs: dict[str, list[int | str]]
    operators: dict[str, int]
    verification: Verification
    input: list[str] = field(default_factory=list)  # the words of --input
    toolchain: ToolchainPlan | None = None
    quantisation: Quantisation | None = None
    calibration: Calibration | None = None
    decoders: list[FileInfo] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Timing:
    model: str
    runtime: str
    median_ms: float
    quartiles_ms: tuple[float, float]
    ratio: float  # to the first model, in the same rounds: the median over rounds
    ratio_interval: tuple[float, float]  # 95%
    within_noise: bool
    image_size: list[int] = field(default_factory=list)


@dataclass(frozen=True, repr=False)
class Benchmark(Document):
    kind = "benchmark"
    device: str
    image_size: list[int]  # the first model's
    threads: int
    rounds: int
    timings: list[Timing]
    notes: list[str] = field(default_factory=list)
