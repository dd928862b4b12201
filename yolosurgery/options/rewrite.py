"""The options of `convert` and `rewrite`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal

from yolosurgery.errors import RequestError
from yolosurgery.flags import flag
from yolosurgery.options import parsers, shared
from yolosurgery.options.declaration import Options, Parsed, choices_of, option
from yolosurgery.options.prices import ChannelPrices
from yolosurgery.options.shared import ImageSizeOption, ImageSources, LayersOption, RepoOptions, StageProgress, Target
from yolosurgery.safety import files
from yolosurgery.safety.files import PathLike

StemForm = Literal["conv", "focus", "conv7", "conv2-3"]
C3Form = Literal["full", "full-fresh"]
SppForm = Literal["sppf", "spp", "pool3"]
UpsampleForm = Literal["deconv"]
ActForm = Literal["relu", "relu6", "leaky", "hardswish"]
PrunedParts = Literal["channels", "bottlenecks"]
UserRewrite = Callable[[Any], Any]  # from a Site to an Edit, a Refusal or None
_UserRewritesOption = Parsed[Iterable[UserRewrite] | UserRewrite | None, Sequence[UserRewrite]]

DEFAULT_STEPS = 2000
_PRUNING_STEPS = 4000  # a narrower model has more to relearn
DEFAULT_BATCH = 8
NOT_GIVEN: Any = object()  # for `ema` and `optimizer`, where None says that there is none

_RELEASE = "Releases"
_EXACT = "Exact rewrites, which keep what the model computes"
_INTERFACE = "Classes, levels, channels and layers"
_LOSSY = "Lossy changes, which need --recover or --allow-lossy"
_RECOVERY = "Recovering the accuracy"


@dataclass(kw_only=True)
class RewriteOptions(Options):
    """What to do to a model, whether it is a file or a live one."""

    target: Target | None = option(
        None,
        "Write a checkpoint that this YOLOv5 release loads and trains. Use v7.0 for master too. The ultralytics "
        "package predicts with the trained head, but trains a new one.",
        section=_RELEASE,
    )
    strip: bool = option(
        False, "Drop the training state, and keep the EMA weights, which YOLOv5 predicts with.", section=_RELEASE
    )

    stem: StemForm | None = option(
        None,
        "Rewrite the first layer. conv is one 6×6 convolution, as from v6.0 on. focus is the Focus block of v5.0 "
        "and earlier. conv7 is a 7×7 convolution, for devices that reject even kernels. conv2-3 is a 2×2 and a "
        "3×3, for devices that are slow at large kernels.",
        section=_EXACT,
    )
    spp: SppForm | None = option(
        None,
        "Rewrite the pooling block. sppf is that of v6.0 and later, and spp is the earlier one. pool3 uses only "
        "3×3 pools.",
        section=_EXACT,
    )
    upsample: UpsampleForm | None = option(
        None,
        "Replace each Upsample with a transposed convolution, for a device that has no Resize operator.",
        section=_EXACT,
    )
    c3: C3Form | None = option(
        None,
        "Replace each C3 with a plain chain of full-width bottlenecks. full is exact, and about triples the MACs. "
        "full-fresh puts in new ResNet-style blocks, so it needs --recover or --allow-lossy.",
        section=_EXACT,
    )

    classes: Parsed[Iterable[str | int] | int | None, str | Sequence[str | int] | None] = option(
        None,
        "Keep only these classes, in this order. Give names or indices, separated by commas.",
        section=_INTERFACE,
        metavar="NAMES",
        repeated="join",
        parse=parsers.parse_classes,
    )
    add_classes: Parsed[str | Iterable[str] | None, Sequence[str] | None] = option(
        None,
        "Append these classes. They find nothing until they are trained.",
        section=_INTERFACE,
        metavar="NAMES",
        repeated="join",
        parse=parsers.parse_new_class_names,
    )
    rename_class: Mapping[str, str] | None = option(
        None,
        "Rename a class. You can repeat this option.",
        section=_INTERFACE,
        metavar="OLD=NEW",
        repeated="list",
        parse=parsers.parse_renames,
        from_text=parsers.renames_from_text,
    )
    strides: Parsed[Iterable[int] | int | str | None, Sequence[int] | None] = option(
        None,
        "Keep only the detection levels with these strides, and remove the layers that fed only the others.",
        section=_INTERFACE,
        metavar="8,16",
        repeated="join",
        parse=parsers.parse_strides,
    )
    channels: int | None = option(
        None,
        "Make the model take images with 1 channel, or with more than 3.",
        section=_INTERFACE,
        metavar="N",
        repeated="error",
        parse=parsers.parse_channels,
    )
    cfg: PathLike | Mapping[str, Any] | None = option(
        None,
        "Transfer the weights into the architecture of this yaml. If OLD is a state dict, give the yaml that it "
        "was trained with.",
        section=_INTERFACE,
        metavar="MODEL.yaml",
        repeated="error",
        parse=parsers.parse_model_yaml,
    )
    rewrites: _UserRewritesOption = option((), None, parse=parsers.parse_functions)
    lossy_rewrites: _UserRewritesOption = option((), None, parse=parsers.parse_functions)

    act: ActForm | None = option(None, "Replace every activation function with this one.", section=_LOSSY)
    slope: float | None = option(
        None,
        "The negative slope of --act leaky, such as 26/256.",
        section=_LOSSY,
        metavar="NUMBER",
        shown_default="0.1",
        parse=parsers.fraction_between_0_and_1("must be between 0 and 1, such as 0.1 or 26/256."),
        from_text=parsers.fraction_from_text,
    )
    layers: LayersOption = shared.layers("Limit --act and --c3 to these layers.", section=_LOSSY, metavar="2,4")
    prune: float | None = option(
        None,
        "Remove channels and bottlenecks worth this fraction of the MACs, such as 0.35.",
        section=_LOSSY,
        metavar="FRACTION",
        repeated="error",
        parse=parsers.fraction_between_0_and_1(
            "is the fraction of the MACs to remove, from 0 to 1. For 35%, write 0.35."
        ),
    )
    prune_only: PrunedParts | None = option(
        None, "Let --prune remove only channels, or only whole bottlenecks.", section=_LOSSY, belongs_to="prune"
    )
    prices: Parsed[str | tuple[int, float] | None, ChannelPrices] = option(
        ChannelPrices(),
        "Tell --prune how the runtime spends its time: it computes channels in blocks of MULTIPLE, and each "
        "output value costs as much as COST MACs. `optimize` measures both.",
        section=_LOSSY,
        metavar="MULTIPLE,COST",
        repeated="error",
        parse=ChannelPrices.parse,
        belongs_to="prune",
    )
    allow_lossy: bool = option(
        False,
        "Write the changed model without recovering its accuracy, so that you can train it yourself.",
        section=_LOSSY,
    )

    recover: Parsed[ImageSources | None, Sequence[PathLike] | None] = option(
        None,
        "Train the changed model to imitate OLD on these photos, which need no labels. Give a folder, a quoted "
        "glob, a .txt list or a data yaml.",
        section=_RECOVERY,
        metavar="IMAGES",
        repeated="list",
        parse=parsers.parse_photo_sources,
    )
    steps: Parsed[int | None, int] = option(
        DEFAULT_STEPS,
        "The number of distillation steps. With 0, only the layer-wise least-squares fit runs.",
        section=_RECOVERY,
        shown_default=f"{DEFAULT_STEPS}, or {_PRUNING_STEPS} with --prune",
        parse=parsers.integer_in(0, 10**7),
        belongs_to="recover",
    )
    batch: Parsed[int | None, int] = option(
        DEFAULT_BATCH,
        "The number of photos in each step.",
        section=_RECOVERY,
        parse=parsers.integer_in(1, 4096),
        belongs_to="recover",
    )
    imgsz: ImageSizeOption = shared.imgsz(section=_RECOVERY, belongs_to="recover")
    device: str | int | None = shared.device(
        None, section=_RECOVERY, shown_default="cuda if there is one", belongs_to="recover"
    )
    seed: Parsed[int | None, int] = shared.seed(section=_RECOVERY, belongs_to="recover")
    data: PathLike | None = shared.data(
        "Measure the mAP of both models on this data set's validation images.", section=_RECOVERY, belongs_to="recover"
    )
    max_map_drop: float | None = shared.max_map_drop(section=_RECOVERY, belongs_to="recover")

    progress: StageProgress | None = None

    @property
    def structural(self) -> list[str]:
        """The given options that change layers, as a model yaml can, named for an error message."""
        names = ("stem", "c3", "spp", "upsample", "act", "prune", "strides", "rewrites", "lossy_rewrites")
        declared = self.declared()
        return [declared[name].in_messages for name in names if getattr(self, name)]

    def check(self) -> None:
        if self.layers and not (self.c3 or self.act):
            raise RequestError(
                f"{flag('--layers')} limits {flag('--c3')} and {flag('--act')} to some layers. Add one of those, or "
                "leave it out."
            )
        if self.channels and self.recover:
            raise RequestError(
                f"{flag('--recover')} shows both models the same photos. Convert with {flag('--channels')} in a run "
                "of its own."
            )
        if self.slope is not None and self.act != "leaky":
            raise RequestError(
                f"{flag('--slope')} is the slope of {flag('--act', 'leaky')}. Add that, or leave it out."
            )

    def implied(self) -> dict[str, Any]:
        """Return `--stem conv` if no option says what to do, and more steps for the recovery of a pruned model."""
        if self.prune and self.recover and "steps" not in self.given:
            return {"steps": _PRUNING_STEPS}
        requested = self.given.keys() & RewriteOptions.declared().keys()
        return {} if requested - {"allow_lossy"} else {"stem": "conv"}


def forms_of(name: str) -> list[str]:
    """Return the words that a rewrite option takes. The list is empty if it takes a value of the user's."""
    return choices_of(RewriteOptions.declared()[name].accepted_type)


@dataclass
class ConvertOptions(RepoOptions, RewriteOptions):
    """The arguments of `convert`."""

    old: PathLike
    new: PathLike
    _: KW_ONLY
    report: PathLike | None = shared.report()
    force: bool = shared.force()

    def check(self) -> None:
        for path in (self.old, self.new):
            if not files.is_path(path):
                raise RequestError(
                    f"convert takes two paths, not a {type(path).__name__}. For a live model, use rewrite."
                )
        super().check()
        if files.is_yaml(self.old) and not files.is_yaml(self.new):
            raise RequestError(
                f"A yaml has no weights, and converts to a yaml. To put weights in it, name it with {flag('--cfg')}."
            )
        if self.repo is not None and (self.rewrites or self.lossy_rewrites):
            raise RequestError(
                f"Your own rewrites cannot follow into the process of {flag('--repo')}. Load the model, and use "
                "rewrite."
            )
        if files.is_yaml(self.new):
            self._check_needs_no_weights()

    def _check_needs_no_weights(self) -> None:
        names = ["recover", "report", "strip"]
        if files.is_yaml(self.old):
            names += ["repo", "cfg"]
        refused = [self.declared()[name].in_messages for name in names if name in self.given]
        if self.target == "ultralytics":
            refused.append(flag("--target", "ultralytics"))
        if refused:
            raise RequestError(
                f"{refused[0]} applies to a trained checkpoint, and a yaml has no weights. Leave it out."
            )

    def implied(self) -> dict[str, Any]:
        """Writing a checkpoint's yaml says what to do, so it implies no rewrite."""
        extracts_yaml = files.is_yaml(self.new) and not files.is_yaml(self.old)
        return {} if extracts_yaml else super().implied()


@dataclass
class LiveRewriteOptions(RewriteOptions):
    """The arguments of `rewrite`."""

    model: object
    _: KW_ONLY
    ema: object = NOT_GIVEN
    optimizer: Any = NOT_GIVEN  # a torch.optim.Optimizer or None
    target: None = field(default=None, init=False)
    strip: bool = field(default=False, init=False)

    @classmethod
    def check_names(cls, values: Mapping[str, Any]) -> None:
        if values.keys() & {"target", "strip"}:
            raise RequestError("`target` and `strip` apply to files. Save the model, then use yolosurgery.convert.")
        super().check_names(values)
