"""What each command returns. The CLI prints these objects, and `--json` is their `to_json()` (docs/reports.md)."""

import math
from collections.abc import Callable
from dataclasses import asdict, astuple, dataclass, field
from typing import Any, ClassVar, Literal

from yolosurgery.safety.files import PathLike, sha256
from yolosurgery.version import __version__

FORMAT_VERSION = 1
Task = Literal["detect", "segment", "classify", "unknown"]
Subject = Literal["model", "EMA"]
Aspect = Literal["bias", "local bias", "scale", "noise", "mix-up"]
Precision = Literal["fp32", "fp16", "int8"]
Format = Literal["checkpoint", "live", "onnx", "tflite", "openvino", "ncnn", "coreml", "rknn", "callable", "tensors"]
VerdictWord = Literal[
    "PASS",
    "PASS (blocks only)",
    "PASS (accuracy only)",
    "PASS (detections only)",
    "PASS (some classes only)",
    "PASS (emulated)",
    "RECOVERED",
    "CHANGED",
    "OPTIMIZED",
    "DONE",
    "FAIL",
]
Severity = Literal["failure", "doubt", "shortfall", "limitation", "cause", "note"]  # see `parity.findings`


def _json_safe(value: Any) -> Any:
    """Replace NaN and infinity, which JSON lacks, with None, and tuples with lists."""
    if isinstance(value, dict):
        return {key: _json_safe(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_json_safe(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value


@dataclass(frozen=True)
class Document:
    """The base of every report that a command returns."""

    kind: ClassVar[str]
    # Gives the text that the command prints. The package's `__init__` sets it, since `report/` imports this module.
    formatter: ClassVar[Callable[["Document", bool], str]]

    def to_json(self) -> dict[str, Any]:
        """Return the document that `--json` prints."""
        heading = {"format_version": FORMAT_VERSION, "tool_version": __version__, "kind": self.kind}
        return heading | _json_safe(asdict(self))

    def to_text(self, verbose: bool = False) -> str:
        """Return the text that the command prints. `verbose` adds the diagnostics, as `--verbose` does."""
        return Document.formatter(self, verbose)

    def __repr__(self) -> str:
        return self.to_text()


@dataclass(frozen=True)
class Finding:
    """One result of one of the judge's checks. `report.findings.sentence` words it."""

    code: str
    severity: Severity
    values: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, repr=False)
class Judged(Document):
    """A report with the judge's verdict, and the findings that it rests on."""

    verdict: VerdictWord
    passed: bool = field(init=False)
    findings: list[Finding]

    def __post_init__(self) -> None:
        object.__setattr__(self, "passed", self.verdict != "FAIL")


@dataclass(frozen=True)
class Failure(Document):
    """What `--json` prints when a command ends in an error."""

    kind = "error"
    error: str  # the exception's class
    message: str
    findings: list[Finding] = field(default_factory=list)  # the judge's, if it gave no verdict


@dataclass(frozen=True)
class FileInfo:
    """A file that was read or written."""

    path: str
    sha256: str

    @classmethod
    def of(cls, path: PathLike, stored_at: PathLike | None = None) -> "FileInfo":
        """Hash a file. `stored_at` is its temporary name, if it has not been published yet."""
        return cls(str(path), sha256(stored_at or path))


@dataclass(frozen=True)
class Cost:
    """The size of a model or of some layers, and their MACs."""

    parameters: int | None  # None in a yaml whose rows that are not stock hide them
    fused_parameters: int | None
    multiply_adds: int | None  # MACs for one 640-pixel image; None if a block that is not stock hides the shapes


@dataclass(frozen=True)
class BlockInfo:
    """One layer's block, as a report shows it."""

    name: str
    channels_in: int | None
    channels_out: int | None
    parameters: int | None


@dataclass(frozen=True)
class Measure:
    """The absolute error of one kind of output, such as boxes or scores, over every input."""

    name: str
    worst: float
    mean: float
    tolerance: float | None  # None where the figure is reported but does not decide
    unit: str = ""
    subject: Subject = "model"

    @property
    def passed(self) -> bool:
        """Whether the worst error is finite, and within any tolerance."""
        return math.isfinite(self.worst) and (self.tolerance is None or self.worst <= self.tolerance)


@dataclass(frozen=True)
class Statistic:
    """One statistic of B's error against A, over all the candidates of every image."""

    scope: str  # "model"; "head" if both heads read the same features; "confident"; or a further set of outputs
    name: str  # the kind of output
    aspect: Aspect
    value: float
    limit: float
    unit: str
    where: str  # the column, level or anchor that is worst

    @property
    def passed(self) -> bool:
        """Whether rounding explains the value."""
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
    """How closely a rewritten model reproduces the one before it."""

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
    """What one option did to a run of layers."""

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
    bottlenecks_before: int | None = None  # None for a block that has none
    bottlenecks_after: int | None = None


@dataclass(frozen=True)
class LayerTransfer:
    """How many of one layer's parameters --cfg kept, added and dropped."""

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
    """The report of `convert` and `rewrite`."""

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
        """The sentence on why it failed, if it did."""
        for part in (self.parity, self.repo_parity, self.recovery):
            if part and part.failure:
                return part.failure
        return None


@dataclass(frozen=True)
class MergedSource:
    """Where one of the merged models is in the result, and how closely it is reproduced."""

    source: FileInfo
    classes: list[int | None]  # for each of its own, the merged model's; None if --shared-classes first dropped it
    layer_map: list[list[int]]
    shared_layers: list[int]  # by its own numbers: those that an earlier source has too
    cost: Cost
    parity: Parity


@dataclass(frozen=True, repr=False)
class Merge(Judged):
    """The report of `merge`."""

    kind = "merge"
    sources: list[MergedSource]
    output: FileInfo | None  # None when nothing was written
    names: list[str]
    cost: Cost
    saved: Cost  # by the shared layers
    notes: list[str]

    @property
    def failure(self) -> str | None:
        """The sentence on the first source that the merged model does not reproduce, if there is one."""
        for part in self.sources:
            if part.parity.failure:
                return f"For {part.source.path}: {part.parity.failure}"
        return None


@dataclass(frozen=True)
class HistoryStep:
    """One thing that a file says was done to its model. It is a claim, and no check relies on it."""

    command: str  # "convert", "rewrite", "merge" or "export"; or "unknown" for a change by another program
    source_sha256: list[str | None]  # of each source; None for a live model
    options: dict[str, Any]  # by their names in Python. One that names files is only True
    version: str | None  # of yolosurgery
    verdict: VerdictWord | None  # None if the result was not checked
    branch: list[int] = field(default_factory=list)  # for each later merge, the last first: which source this went into


@dataclass(frozen=True)
class LayerInfo:
    """One layer of an inspected model."""

    index: int
    inputs: list[int]
    block: BlockInfo
    stock: bool
    multiply_adds: int | None


@dataclass(frozen=True)
class RewriteStatus:
    """Whether one form of one option applies to an inspected model."""

    option: str
    status: Literal["applies", "already", "no"]
    layers: list[int]
    detail: str


@dataclass(frozen=True)
class Obstacle:
    """A construct that some toolchains reject or run slowly."""

    construct: str
    layers: list[int]
    remedy: str
    rejected_by: list[str]
    slows: list[str]


@dataclass(frozen=True, repr=False)
class Inspection(Document):
    """The report of `inspect` on a checkpoint, a live model or a model yaml."""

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
    history: list[HistoryStep] = field(default_factory=list)  # the oldest step first


@dataclass(frozen=True)
class TensorInfo:
    """An input or an output of a graph."""

    name: str
    shape: list[int | None]  # None where a size is free
    dtype: str
    scale: float | None = None  # of a quantised one
    zero_point: int | None = None


@dataclass(frozen=True, repr=False)
class GraphInspection(Document):
    """The report of `inspect` on an exported graph."""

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
    history: list[HistoryStep] = field(default_factory=list)  # the oldest step first


@dataclass(frozen=True)
class ModelInfo:
    """One of the two models of a verification."""

    path: str
    sha256: str | None  # None for a live model, a callable and a folder
    format: Format
    precision: Precision
    detail: str
    layout: str = ""  # how its outputs were read


@dataclass(frozen=True)
class MetadataCheck:
    """Whether two models record the same class names, strides or anchors."""

    name: str
    same: bool | None  # None if one side does not record it
    detail: str


@dataclass
class DetectionCounts:
    """How the detections of two models pair up after NMS."""

    matched: int = 0
    lost: int = 0
    gained: int = 0
    relabelled: int = 0
    borderline: int = 0  # on one side only, but by no more than rounding; these count as neither lost nor gained

    def __add__(self, other: "DetectionCounts") -> "DetectionCounts":
        return DetectionCounts(*map(sum, zip(astuple(self), astuple(other), strict=True)))

    @property
    def changed(self) -> int:
        """The detections that were lost, gained or relabelled."""
        return self.lost + self.gained + self.relabelled


@dataclass(frozen=True)
class ImageResult:
    """The detections and the worst score error of one image."""

    path: str
    counts: DetectionCounts
    score_error: float


@dataclass(frozen=True)
class Detections:
    """The detections of all images, and the images that differ most."""

    counts: DetectionCounts
    allowed_changes: int
    worst_images: list[ImageResult]


@dataclass(frozen=True)
class NmsSettings:
    """The settings of non-maximum suppression. The defaults are those of YOLOv5's detect.py and val.py."""

    conf: float = 0.25  # a detection's score must be above this
    iou: float = 0.45  # of two boxes that overlap by more, the weaker is dropped
    max_det: int | None = 300  # in one image; None if there is no limit, or none is known
    agnostic: bool = False  # boxes of different classes suppress each other too
    multi_label: bool = False  # a box counts for each class above the threshold, and not only for its best


@dataclass(frozen=True)
class MapComparison:
    """mAP of A, of B, and B's minus A's."""

    a: float
    b: float
    difference: float


@dataclass(frozen=True)
class ClassAccuracy:
    """The AP of both models for one class, or their mAP."""

    name: str
    instances: int
    map50: MapComparison
    map50_95: MapComparison


@dataclass(frozen=True)
class Accuracy:
    """The box mAP of both models on a labelled data set."""

    overall: ClassAccuracy
    classes: list[ClassAccuracy]
    max_drop: float
    sources: list[str] = field(default_factory=list)  # the folders or lists that the images came from
    image_size_a: list[int] = field(default_factory=list)  # the height and width that each was scored at
    image_size_b: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class SkippedImage:
    """An image that could not be used."""

    path: str
    reason: str


@dataclass(frozen=True)
class Agreement:
    """How far a lossy model's detections agree with its original's, on held-out photos."""

    score: float  # from 0 to 1
    counts: DetectionCounts


@dataclass(frozen=True)
class ClassEstimate:
    """How much of one class a lossy model keeps, against the original's pseudo-labels."""

    name: str
    instances: int  # that the original finds, in the held-out photos and in a sample of the others
    kept: float  # the AP50 against those; for a classifier, its top-1 agreement


@dataclass(frozen=True)
class AccuracyEstimate:
    """The fraction of the original's accuracy that a lossy model keeps, estimated with no labels."""

    kept: float
    at_least: float  # after a margin for the number of photos
    classes: list[ClassEstimate]


@dataclass(frozen=True)
class CurvePoint:
    """The agreement on the held-out photos after some steps of distillation."""

    step: int  # 0 is the refit alone
    score: float


@dataclass(frozen=True)
class Recovery:
    """How --recover ran, and what it got back."""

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
    """The report of `verify`, which `export` holds too."""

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
    views: int = 0  # augmented crops of the images, added for the statistics
    accuracy_only: bool = False  # then `passed` does not say that they are the same model
    scope: str | None = None  # such as "for gray images", if they were compared only in part
    accuracy_at_trained_size: Accuracy | None = None  # B against A at its trained size, if `image_size` is another
    nms: NmsSettings | None = None  # of a B that ends in NMS: as given, recorded or inferred


@dataclass(frozen=True)
class Choice:
    """Something that a toolchain's preset did to the graph, and why."""

    what: str
    why: str


@dataclass(frozen=True)
class NextStep:
    """A command or script to run after an export."""

    purpose: str
    language: Literal["sh", "python"]
    code: str


@dataclass(frozen=True)
class ToolchainPlan:
    """What a toolchain's preset chose, and what to run next."""

    name: str
    choices: list[Choice]
    next_steps: list[NextStep]


@dataclass(frozen=True)
class LayerLoss:
    """What quantising one layer costs."""

    layer: int
    name: str
    agreement: float  # with this layer alone in INT8


@dataclass(frozen=True)
class Quantisation:
    """How --int8 was calibrated, and how far the result agrees with the checkpoint."""

    images: int  # that it was calibrated on; 0 if only the weights are quantised
    float_layers: list[int]
    agreement: float | None  # None if the model finds nothing in the images
    costliest: list[LayerLoss]  # only when it loses too much
    held_out: bool = True  # whether `agreement` is from images that it was not calibrated on


@dataclass(frozen=True)
class Calibration:
    """The calibration set that --calibration wrote."""

    folder: str
    list_file: str
    images: int
    skipped_images: list[SkippedImage]


@dataclass(frozen=True, repr=False)
class Export(Judged):
    """The report of `export`."""

    kind = "export"
    source: FileInfo
    output: FileInfo | None  # None when nothing was written
    sidecar: FileInfo | None
    opset: int | None  # None for any format but ONNX
    inputs: dict[str, list[int | str]]
    outputs: dict[str, list[int | str]]
    operators: dict[str, int]
    verification: Verification
    input: list[str] = field(default_factory=list)  # the words of --input
    toolchain: ToolchainPlan | None = None
    quantisation: Quantisation | None = None
    calibration: Calibration | None = None
    decoders: list[FileInfo] = field(default_factory=list)
    format: Format = "onnx"
    runtime: str = "ONNX Runtime"  # that it was verified on
    companions: list[FileInfo] = field(default_factory=list)  # its .bin and its yaml
    configs: list[FileInfo] = field(default_factory=list)  # DeepStream's labels.txt and nvinfer config
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Detection:
    """One object that a model found, or one of a classifier's best answers. Lengths are in the image's own pixels."""

    label: int
    name: str
    score: float
    box: list[float] | None = None  # left, top, right and bottom; None for a classifier
    polygon: list[list[float]] | None = None  # a segmenter's: the x and y of the points around its mask's largest part


@dataclass(frozen=True)
class ImagePredictions:
    """What a model found in one image, best first."""

    path: str
    size: list[int]  # its height and width, after any EXIF rotation
    detections: list[Detection]
    drawing: str | None = None  # with --out, the files that were written for it
    labels: str | None = None


@dataclass(frozen=True, repr=False)
class Predictions(Document):
    """The report of `predict`."""

    kind = "predictions"
    model: ModelInfo
    task: Task
    image_size: list[int]
    conf: float
    iou: float
    images: list[ImagePredictions]
    skipped_images: list[SkippedImage]
    out: str | None
    notes: list[str]


@dataclass(frozen=True)
class Timing:
    """The latency of one model in one runtime."""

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
    """The report of `bench`."""

    kind = "benchmark"
    device: str
    image_size: list[int]  # the first model's
    threads: int
    rounds: int
    timings: list[Timing]
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Candidate:
    """One model that `optimize` built and measured."""

    description: str
    image_size: list[int]
    precision: Precision
    cost: float  # in milliseconds, as the baseline's time over `speedup`; or what `cost=` returned
    speedup: float  # over the baseline, in the same rounds
    speedup_interval: tuple[float, float]  # 95%
    accuracy: float  # in the report's `metric`
    drop: float  # from the baseline's accuracy on the same images
    file_bytes: int
    meets_goal: bool = False
    is_worth_having: bool = False  # it is not rejected, and no other that is not is both faster and more accurate
    is_chosen: bool = False
    rejection: str | None = None  # why it cannot be used, whatever the goal


@dataclass(frozen=True)
class ClassResult:
    """One class's accuracy, in the baseline and in the model that `optimize` wrote."""

    name: str
    instances: int
    before: float
    after: float


@dataclass(frozen=True)
class SearchSettings:
    """The goal of `optimize`, and how its candidates were measured."""

    goal_speedup: float | None
    goal_max_map_drop: float | None
    runtime: str | None  # None with `cost=`
    threads: int
    metric: Literal["mAP50-95", "top-1 accuracy"]
    is_estimate: bool  # there were no labels
    selection_images: int  # that the candidates were scored on
    report_images: int  # the others, that the result was scored on
    minutes: float  # the limit


@dataclass(frozen=True, repr=False)
class Optimization(Judged):
    """The report of `optimize`."""

    kind = "optimization"
    source: FileInfo
    settings: SearchSettings
    candidates: list[Candidate]  # the baseline, and then the others from slow to fast
    seconds: float  # that the search took, without the last export
    stopped_by: Literal["time", "interrupt"] | None
    skipped_images: list[SkippedImage]
    notes: list[str]
    # The rest is set if the goal was met, or else `nearest` may be.
    output: FileInfo | None = None
    checkpoint: FileInfo | None = None  # if the model had to be converted
    image_list: FileInfo | None = None  # if it was calibrated or trained
    result: Candidate | None = None  # the written file, timed again and scored on the other images
    classes: list[ClassResult] = field(default_factory=list)  # on those images
    commands: list[str] = field(default_factory=list)  # that reproduce it
    export: Export | None = None
    nearest: Candidate | None = None
