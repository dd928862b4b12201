"""From a request to the model and the form of its graph, with a reason for each choice that a preset made."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from yolosurgery.data.images import Size
from yolosurgery.deploy.config import ExportConfig
from yolosurgery.deploy.paired_stem import can_pair
from yolosurgery.deploy.preprocessing import check_pixels
from yolosurgery.deploy.request import ExportRequest
from yolosurgery.errors import RequestError
from yolosurgery.flags import Label
from yolosurgery.graph import engine
from yolosurgery.graph.edit import Edit, Outcome, Refusal
from yolosurgery.graph.engine import Draft
from yolosurgery.model.copies import eval_copy
from yolosurgery.model.head import Head
from yolosurgery.model.network import Network
from yolosurgery.model.weights import Weights
from yolosurgery.options import DEFAULT_OPSET, RewriteOptions
from yolosurgery.results import Choice
from yolosurgery.rewrites import merged_head
from yolosurgery.rewrites.table import chosen
from yolosurgery.targets import toolchains
from yolosurgery.targets.toolchains import Preset

NO_KNOWN_COLUMNS = "This model's head does not give YOLOv5's maps and rows, so we do not know its columns"


@dataclass(frozen=True)
class PreparedModel:
    draft: Draft
    form: ExportConfig
    choices: tuple[Choice, ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def network(self) -> Network:
        return self.draft.weights.predicting

    def _edited(self, outcomes: dict[int, Outcome], label: Label) -> "PreparedModel":
        draft = replace(self.draft, weights=self.draft.weights.clone())
        return replace(self, draft=engine.apply(draft, engine.accepted(draft, outcomes, label), label)[0])

    def with_own_head_convolutions(self) -> "PreparedModel":
        needs_them = self.form.split or self.form.sigmoid
        outcomes = engine.survey(self.draft, merged_head.plan) if needs_them else {}
        return self._edited(outcomes, Label("--split-heads", True)) if outcomes else self

    def rewritten(self, option: str, form: str, why: str | None) -> "PreparedModel":
        request = RewriteOptions.parse({option: form})
        (rewrite,) = chosen(request)
        label, outcomes = rewrite.label(request), rewrite.survey(self.draft, request)
        if refusal := next((outcome for outcome in outcomes.values() if isinstance(outcome, Refusal)), None):
            return replace(self, notes=(*self.notes, f"{label} was left out: {refusal.reason.partition('. ')[0]}."))
        if not any(isinstance(outcome, Edit) for outcome in outcomes.values()):
            return self
        return self._edited(outcomes, label).because(str(label), why)

    def because(self, what: str, why: str | None) -> "PreparedModel":
        return replace(self, choices=(*self.choices, Choice(what, why))) if why else self


def _with_preset(tailored: PreparedModel, preset: Preset, int8: bool) -> PreparedModel:
    # A classifier takes any size, and the stem's forms are the same only on whole blocks of pixels.
    keeps_stem = any(side % 4 for side in tailored.form.size) or (int8 and preset.keeps_stem_in_int8)
    keeps_stem = keeps_stem or (preset.keeps_narrow_stem and can_pair(tailored.network))
    if preset.paired_stem and not keeps_stem and can_pair((plain := tailored.rewritten("stem", "conv", None)).network):
        tailored = replace(plain, form=replace(plain.form, paired_stem=True)).because("paired stem", preset.paired_stem)
    for (option, form), why in preset.rewrites.items():
        if not (option == "stem" and (keeps_stem or tailored.form.paired_stem)):
            tailored = tailored.rewritten(option, form, why)
    if preset.relu_pays and toolchains.has_silu(tailored.network):
        hint = f"{preset.relu_pays}. `yolosurgery convert --act relu --recover PHOTOS` trades some accuracy for those."
        tailored = replace(tailored, notes=(*tailored.notes, hint))
    return tailored


def _notes_on_head(head: Head, form: ExportConfig, has_decoder: bool) -> Iterator[str]:
    if head.own and form.raw and not head.own.decodes_as_stock:
        yield "This fork decodes its boxes in its own way. Follow its head's code, not YOLOv5's formula."
    if head.own and form.raw and head.extras:
        yield f"The {head.extras} extra columns are raw too: decode them as the fork's head does."
    if head.own and head.own.classes_come_last is None and (form.split or form.sigmoid or has_decoder):
        yield "Its code does not show whether the classes or the extra columns come first. We assume the classes."


def apply_preset(original: Network, request: ExportRequest, size: Size) -> PreparedModel:
    """The user's own choice of heads or opset goes before a preset's."""
    preset, is_detector = request.preset, original.head.is_detector
    if request.heads and not is_detector:
        why = "A classifier's output is raw" if original.head.task == "classify" else NO_KNOWN_COLUMNS
        raise RequestError(f"{min(request.heads)} is for detection and segmentation. {why}. Leave it out.")
    check_pixels(request.pixels, original)
    heads = request.heads or ({preset.heads[0]} if preset and is_detector else set())
    opset = request.opset or (preset.opset[0] if preset else DEFAULT_OPSET)
    layout = {"raw": bool(heads), "split": "--split-heads" in heads, "sigmoid": "--sigmoid-heads" in heads}
    form = ExportConfig(size, opset, request.batch, request.dynamic, request.half, request.pixels, **layout)
    tailored = PreparedModel(Draft.of(Weights(Network(eval_copy(original.root)))), form).with_own_head_convolutions()
    tailored = replace(tailored, notes=tuple(_notes_on_head(original.head, form, request.has_decoder)))
    if preset is None:
        return replace(tailored, notes=(*tailored.notes, *toolchains.rejections(original)))
    tailored = _with_preset(tailored, preset, request.int8)
    tailored = tailored.because(*preset.heads) if heads and not request.heads else tailored
    return tailored if request.opset else tailored.because(f"opset {opset}", preset.opset[1])
