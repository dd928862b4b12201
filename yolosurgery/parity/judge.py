"""The one judge. `convert`, `rewrite`, `export`, `verify` and `--repo` all gather evidence and bring it here.

A verdict has failures, which say that the models differ, and doubts, which say that the evidence cannot tell.
A comparison that could not have failed is a doubt, never a pass.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from yolosurgery.errors import RunError, some_of
from yolosurgery.parity.batches import batch_failures
from yolosurgery.parity.diagnosis import moved_masks, usual_mistake
from yolosurgery.parity.differences import FAINT, Tally, relative_error, tells_apart
from yolosurgery.parity.evidence import Differences, Evidence
from yolosurgery.parity.in_step import InStep, as_layers, compare_in_step
from yolosurgery.parity.kernels import changed_kernel
from yolosurgery.parity.layers import layer_errors
from yolosurgery.parity.pair import Pair
from yolosurgery.parity.sightings import ENOUGH_IMAGES, SCOPE, SCORES
from yolosurgery.parity.standards import UserTolerances
from yolosurgery.parity.statistics import CENTRES, CLASSES, OBJECTNESS, SIZES
from yolosurgery.results import Accuracy, LayerDifference, Measure, Statistic

BLIND = "A's output barely depends on the image, as when untrained"
_LEADS = {"model": "B's", "head": "Given the same features, B's", SCOPE: "On the confident boxes, B's"}
_SPREAD = 10  # how far apart two sound fp32 runs may be, in units of one run's error
_WORTH_MEASURING = 100  # tolerances; a larger difference is never put down to rounding
_TOO_NOISY = 2  # limits; up to here, what may be rounding is a doubt, and labels can settle it
_ORDINARY_LAYER = 0.065  # the noise that an INT8 layer adds, over all of a model's layers
_BLUNT_MAP = 0.05  # a model that scores less has too little to lose
_ENOUGH_ANSWERS = 100  # images, for a classifier's top answers to settle a doubt
_ENOUGH_LABELLED = 16  # images, for mAP to settle one
_LOW_CEILING = 0.7  # a calibration that saw what the model finds leaves room for higher scores


@dataclass(frozen=True)
class Verdict:
    evidence: Evidence
    failures: list[str]
    doubts: list[str]
    notes: list[str]
    outputs: list[Measure]
    statistics: list[Statistic]
    layers: list[LayerDifference]
    layer_tolerance: float | None
    first_divergence: LayerDifference | None
    allowed_changes: int
    is_blind: bool  # the outputs prove nothing
    cause: str | None  # what the checks themselves turned up
    in_fp64: bool = False


def judge(gather: Callable[[torch.dtype], Evidence], user: UserTolerances | None = None) -> Verdict:
    """`gather` measures two models in the given arithmetic, which is fp32 unless that proves too coarse.

    An untrained model can amplify fp32 rounding past the tolerances, and would fail against itself on another
    processor. So a failure that A's own rounding explains is measured again in fp64, at the same tolerances.
    Where one side has no fp64, as with ONNX, that rounding sets the tolerances instead.
    """
    user = user or UserTolerances()
    evidence = gather(torch.float32)
    verdict = _Hearing(evidence, user).verdict()
    own = _own_rounding(verdict) if verdict.failures and user.box_tolerance is user.score_tolerance is None else {}
    if not own or evidence.pair is None:
        return verdict
    amount = ", ".join(f"its {name} by {error:.2g}" for name, error in own.items())
    note = f"This model amplifies fp32 rounding, as untrained ones do: it differs from itself in fp64, {amount}."
    if all(side.runner.in_dtype(torch.float64) for side in (evidence.pair.a, evidence.pair.b)):
        again = _Hearing(gather(torch.float64), user).verdict()
        return replace(again, in_fp64=True, notes=[*again.notes, f"{note} So the two were compared in fp64."])
    again = _Hearing(evidence, user, {name: _SPREAD * error for name, error in own.items()}).verdict()
    return replace(again, notes=[*again.notes, f"{note} Their tolerance is {_SPREAD} times that."])


def _own_rounding(verdict: Verdict) -> dict[str, float]:
    """For each kind of output that is over its tolerance, the model's own fp32 error, if that explains them all."""
    evidence = verdict.evidence
    figures = [(m.name, m.worst, m.tolerance) for m in verdict.outputs]
    figures += [("layers", layer.error, verdict.layer_tolerance) for layer in verdict.layers]
    over = [(name, error, limit) for name, error, limit in figures if limit is not None and not error <= limit]
    if evidence.pair is None or evidence.standard.precision != "fp32" or not over:
        return {}
    side = next((s for s in (evidence.pair.a, evidence.pair.b) if s.runner.in_dtype(torch.float64)), None)
    if side is None or not all(error < _WORTH_MEASURING * limit for _, error, limit in over):
        return {}
    tally, in_layers = Tally(), 0.0
    try:
        doubles, singles = (  # one copy of the weights at a time
            [runner.run(images, with_layers=True) for images in evidence.inputs]
            for runner in map(side.runner.in_dtype, (torch.float64, torch.float32))
            if runner
        )
    except RunError:  # its code insists on fp32
        return {}
    for images, double, single in zip(evidence.inputs, doubles, singles, strict=True):
        tally.add(side.read(double, images), side.read(single, images))
        in_layers = max([in_layers, *(relative_error(t, single.layers[n], FAINT) for n, t in double.layers.items())])
    own = {"layers": in_layers, **{m.name: m.worst for m in tally.measures(evidence.standard.tolerances)}}
    own["confident boxes"] = own.get("boxes", 0)
    explained = all(error <= _SPREAD * own.get(_kind(name), 0) < math.inf for name, error, _ in over)
    return {_kind(name): own[_kind(name)] for name, _, _ in over} if explained else {}


def map_failures(accuracy: Accuracy) -> list[str]:
    drops = (("mAP50", -accuracy.overall.map50.difference), ("mAP50-95", -accuracy.overall.map50_95.difference))
    allowed = accuracy.max_drop
    return [f"{name} drops by {drop:.4f}, more than the {allowed:g} allowed." for name, drop in drops if drop > allowed]


def why_map_proves_little(accuracy: Accuracy, used: int, skipped: int, original: str = "A") -> str | None:
    if skipped > used:
        return f"{skipped} of the {skipped + used} images were skipped, so the mAP proves little. Mend them."
    if accuracy.overall.map50.a > max(accuracy.max_drop, _BLUNT_MAP) or accuracy.max_drop >= 1:
        return None
    return (
        f"{original[0].upper()}{original[1:]}'s mAP50 is only {accuracy.overall.map50.a:.4f}, so it could not drop. "
        f"Use the data set that {original} was trained for, with its classes under the same names."
    )


def _classifies(evidence: Evidence) -> bool:
    return evidence.pair is not None and evidence.pair.a.layout.task == "classify"


def _kind(name: str) -> str:
    return name.rpartition(": ")[2]


def _sentence(statistic: Statistic) -> str:
    name, value, where = statistic.name, statistic.value, f" ({statistic.where})" if statistic.where else ""
    lead = _LEADS.get(statistic.scope, f"In its {statistic.scope}, B's")
    if statistic.aspect == "mix-up":
        return f"{lead} {name} are mixed up: it takes {statistic.where}."

    def amount(figure: float) -> str:
        is_ratio = statistic.unit == "log ratio"
        return f"{math.expm1(figure):.2%}" if is_ratio else f"{figure:.3g} {statistic.unit}"

    found = {
        "noise": f"scatter around A's by {amount(value)}",
        "scale": f"spread {'more' if value > 0 else 'less'} than A's by {amount(abs(value))}",
    }.get(statistic.aspect, f"are off by {'+' if value > 0 else ''}{amount(value)} on average")
    name = "objectness scores" if name == "objectness" else name
    return f"{lead} {name} {found}{where}; rounding explains {amount(statistic.limit)}."


class _Hearing:
    """Weighs one body of evidence. `raised` gives the tolerances that the model's own rounding sets."""

    def __init__(self, evidence: Evidence, user: UserTolerances, raised: dict[str, float] | None = None) -> None:
        self.evidence, self.standard, self.user, self.raised = evidence, evidence.standard, user, raised or {}
        self.failures: list[str] = []
        self.doubts: list[str] = []
        self.notes: list[str] = []
        self.noisy: list[str] = []  # doubts that a measure of accuracy would settle
        self._finds_nothing = evidence.counts is not None and evidence.counts.matched < evidence.images

    def _sets_of_outputs(self) -> Iterator[tuple[str, Differences]]:
        yield "model", self.evidence.outputs
        pair = self.evidence.pair
        for further, differences in zip(pair.further if pair else (), self.evidence.further, strict=True):
            side = further.b if further.b.runner.network is None else further.a
            yield side.layout.description.partition(",")[0], differences

    def _of_worst_errors(self) -> list[Measure]:
        measures = []
        for scope, differences in self._sets_of_outputs():
            for measure in differences.tally.measures(self.standard.tolerances):
                if measure.name == "confident boxes" and self.evidence.layers is not None:
                    continue  # the probes are noise and tiny photos
                measure = replace(measure, tolerance=self.raised.get(measure.name, measure.tolerance))
                if not measure.passed:
                    lead = "The" if scope == "model" else f"In the {scope}, the"
                    self.failures.append(f"{lead} {differences.tally.describe_excess(measure)}.")
                measures.append(measure if scope == "model" else replace(measure, name=f"{scope}: {measure.name}"))
        return measures

    def _of_statistics(self, in_step: InStep | None) -> list[Statistic]:
        """Gives one sentence for each kind of output, about its worst figure."""
        allowances, is_int8 = self.standard.allowances, self.standard.precision == "int8"
        head = in_step and in_step.head
        # Images unlike the model's own overrun the ranges that it was calibrated to, and are clipped.
        if self._finds_nothing and in_step and head and in_step.typical_noise <= _ORDINARY_LAYER:
            allowances = {name: allowance.doubled() for name, allowance in allowances.items()}
        statistics = []
        for scope, differences in self._sets_of_outputs():
            statistics += differences.statistics.report(allowances, scope)
            if not differences.statistics.sees_objectness:
                self.doubts.append(
                    "B rounds small scores to zero, and these images give it hardly any others, so its objectness "
                    "went unchecked. Pass --images or --data with what the model was trained to find."
                )
        statistics += head.statistics.report(self.standard.head_allowances, "head") if head else []
        sightings = self.evidence.outputs.sightings
        statistics += sightings.report() if is_int8 and in_step is None and sightings.are_enough else []
        worst: dict[str, Statistic] = {}
        for statistic in sorted(statistics, key=lambda s: (s.aspect == "mix-up", abs(s.value) / s.limit)):
            if in_step:  # with no head in step, B is another network
                may_be_rounding = head and (statistic.scope != "head" or statistic.aspect == "noise")
            else:
                may_be_rounding = statistic.aspect == "noise" or (self._finds_nothing and statistic.aspect != "bias")
                may_be_rounding = may_be_rounding or statistic.scope == SCOPE
            if statistic.passed:
                continue
            if not (is_int8 and may_be_rounding and abs(statistic.value) <= _TOO_NOISY * statistic.limit):
                worst[statistic.name] = statistic
            elif statistic.name in (CENTRES, SIZES, OBJECTNESS, CLASSES, SCORES, "logits"):
                self.noisy.append(_sentence(statistic))
            else:
                self.doubts.append(
                    f"{_sentence(statistic)} That may be rounding, and box mAP cannot tell. Pass --images of what the "
                    "model finds, or calibrate on more of them."
                )
        self.failures += map(_sentence, worst.values())
        return statistics

    def _allowed_changes(self) -> int:
        counts = self.evidence.counts
        expected = self.standard.changed_share * (counts.matched + counts.changed) if counts else 0
        # The default is a rate, which a handful of boxes can exceed by chance. The user's is a limit.
        return int(expected + 3 * math.sqrt(expected) if self.user.max_changed is None else expected)

    def _of_detections(self) -> None:
        counts, allowed = self.evidence.counts, self._allowed_changes()
        if counts and counts.changed > allowed:
            self.failures.append(
                f"The detections differ: {counts.lost} lost, {counts.gained} gained and "
                f"{counts.relabelled} relabelled, with {allowed} changes allowed."
            )

    def _of_accuracy(self) -> bool:
        """Whether accuracy was measured well enough to vouch for B."""
        accuracy, used, skipped = self.evidence.accuracy, self.evidence.images, self.evidence.skipped
        if accuracy is None:
            return _classifies(self.evidence) and used >= _ENOUGH_ANSWERS
        self.failures += map_failures(accuracy)
        if doubt := why_map_proves_little(accuracy, used, skipped):
            is_relied_on = skipped > used or self.user.max_map_drop is not None or self.standard.precision == "int8"
            (self.doubts if is_relied_on else self.notes).append(doubt)
            return False
        classes = self.evidence.pair.a.names if self.evidence.pair else None
        return used >= _ENOUGH_LABELLED and 3 * len(accuracy.classes) >= len(classes or ())

    def _is_blind(self) -> bool:
        pair, inputs = self.evidence.pair, self.evidence.inputs
        if pair is None:
            return False
        for images in inputs[:2]:
            both = pair.a(images) if len(images) > 1 else None
            one, other = (both.image(0), both.image(1)) if both else (pair.a(images), pair.a(1 - images.flip(2, 3)))
            if tells_apart(one, other):
                return False
        return True

    def _look_at_layers(self, is_blind: bool) -> list[LayerDifference]:
        pair = self.evidence.pair
        if self.evidence.layers is not None or pair is None or self.standard.tolerances.relative is None:
            return self.evidence.layers or []
        runners = pair.a.runner, pair.b.runner
        # Looking into a file means loading it again, so that is left for when it matters.
        if not (self.failures or is_blind or all(runner.network for runner in runners)):
            return []
        first, second = (runner.run(self.evidence.inputs[0], with_layers=True).layers for runner in runners)
        if self.failures and not second:  # its layers have no names, but their values may tell where it starts
            second = as_layers(first, runners[1].features(self.evidence.inputs[0]).layers)
            first = {index: first[index] for index in second}
        return layer_errors((runners[0].network, runners[1].network), first, second)

    def _of_layers(
        self, layers: Sequence[LayerDifference], diverging: Sequence[LayerDifference], is_blind: bool
    ) -> None:
        """For when the outputs agree, of two models that may be built differently."""
        network = self.evidence.pair.a.runner.network if self.evidence.pair else None
        feeding = network.sources(len(network.layers) - 1) if network and network.is_wired else []
        if is_blind and not layers:
            self.doubts.append(f"{BLIND}, so agreeing with it proves nothing. Compare a trained model.")
        elif is_blind and diverging:
            self.failures.append(f"{BLIND}, so the layers decide, and they differ.")
        elif is_blind:
            self.notes.append(f"{BLIND}, so the verdict rests on the layers.")
        elif any(layer.layer in feeding for layer in diverging):
            self.failures.append("The outputs agree on these images, but the features that the head reads differ.")
        elif diverging:
            self.notes.append(f"Layer {diverging[0].layer} differs, but the models agree again after it.")

    def _of_known_layers(self, first: LayerDifference, tolerance: float) -> None:
        amount = f"differs by {first.error:.2g} of its largest value, over the tolerance of {tolerance:g}"
        found = self.evidence.layer_remarks.get(first.layer, amount)
        self.failures.insert(0, f"The first layer that fails is layer {first.layer} ({first.name}): it {found}.")

    def _of_quantised_layers(self, pair: Pair, limit: float, is_vouched_for: bool) -> InStep | None:
        in_step = compare_in_step(pair, self.evidence.inputs, self.standard)
        if in_step is None and not _classifies(self.evidence):
            self._of_unseen_layers(is_vouched_for)
        elif in_step is None or in_step.head is None:
            apart = "The two models' layers could not be put in step, so a small fault would pass as rounding."
            if is_vouched_for:
                self.notes.append(apart)
            else:
                self.doubts.append(f"{apart} Compare it with the checkpoint that it came from, or pass {self._remedy}.")
        elif not (pair.a.runner.network or pair.b.runner.network):
            self.notes.append("Two graphs are put in step only at the head. Against its .pt, every layer is.")
        if layer := next((layer for layer in in_step.layers if layer.error > limit), None) if in_step else None:
            (self.notes if is_vouched_for else self.failures).append(
                f"Given the same input, layer {layer.layer} ({layer.name}) differs by {layer.error:.0%} of its "
                f"spread; rounding explains {limit:.0%}."
            )
        return in_step

    def _of_unseen_layers(self, is_vouched_for: bool) -> None:
        if strays := self.evidence.strays.names():
            self.doubts.append(
                f"B is far further from A on {some_of(strays)} than on the other images, as if those outputs were "
                "another image's. Run the device on them again."
            )
        if self.evidence.outputs.sightings.are_enough or is_vouched_for:
            self.notes.append("B's layers cannot be seen, so the verdict holds for what these images show.")
        else:
            self.doubts.append(
                "B's layers cannot be seen, and these images have too few confident boxes to tell a small fault from "
                f"rounding. Pass --images with {ENOUGH_IMAGES} or more of what the model finds, or {self._remedy}."
            )

    def _of_small_moves(self, pair: Pair) -> str | None:
        """Faults no larger than rounding, which show by a better fit. Gives the usual mistake, if it is one."""
        inputs = self.evidence.inputs[::-1]  # the worst one is the least typical
        self.failures += filter(None, [moved_masks(pair, inputs)])
        return usual_mistake(pair, inputs, "int8")

    def _of_kernels(self, pair: Pair, is_vouched_for: bool) -> str | None:
        """Other weights may be another epoch or a fault, but also a toolchain's own tuning."""
        model, graph = sorted((pair.a.runner, pair.b.runner), key=lambda runner: runner.network is None)
        sentence = changed_kernel(model.network, graph.kernels()) if model.network else None
        if sentence and is_vouched_for:
            self.notes.append(sentence)
        elif sentence:
            self.doubts.append(
                f"{sentence} Was it made from another checkpoint? If your toolchain tunes weights, pass {self._remedy}."
            )
        return sentence

    @property
    def _remedy(self) -> str:
        if _classifies(self.evidence):
            return f"--images with {_ENOUGH_ANSWERS} or more of the model's kind"
        return f"--data with {_ENOUGH_LABELLED} images or more, and a third of the model's classes"

    def _of_graphs(self, pair: Pair) -> None:
        """What single images, and images with nothing to find in them, cannot show."""
        image = self.evidence.inputs[0]
        for side, label in ((pair.a, "A"), (pair.b, "B")):
            self.failures += batch_failures(side, image, self.standard)
            loudest = side.runner.saturated(image) if self._finds_nothing and side.layout.task != "classify" else None
            scores = side.read(loudest, image).confidences if loudest else None
            if scores is not None and (ceiling := float(scores.max())) < _LOW_CEILING:
                self.doubts.append(
                    f"{label} cannot give a score above {ceiling:.2f}, as if calibrated on images in which it finds "
                    "nothing, and these images do not show what that costs. Pass --images or --data with what it finds."
                )

    def verdict(self) -> Verdict:
        evidence, standard = self.evidence, self.standard
        outputs = self._of_worst_errors()
        is_comparable = all(math.isfinite(measure.worst) for measure in outputs)
        self._of_detections()
        is_vouched_for = self._of_accuracy()
        is_blind = is_comparable and self._is_blind()
        tolerance = standard.layer_noise or self.raised.get("layers", standard.tolerances.relative)
        in_step = cause = other_weights = None
        if standard.layer_noise and evidence.pair and is_comparable:
            in_step = self._of_quantised_layers(evidence.pair, standard.layer_noise, is_vouched_for)
            cause = self._of_small_moves(evidence.pair)
            other_weights = self._of_kernels(evidence.pair, is_vouched_for)
        statistics = self._of_statistics(in_step) if standard.allowances and is_comparable else []
        if evidence.pair and not self.failures:
            self._of_graphs(evidence.pair)
        if cause and not self.failures:
            self.failures.append("B is closer to A with one of the usual mistakes made than to A itself.")
        layers = in_step.layers if in_step else self._look_at_layers(is_blind)
        diverging = [layer for layer in layers if tolerance is not None and layer.error > tolerance]
        if evidence.layers is not None and diverging and tolerance is not None:
            self._of_known_layers(diverging[0], tolerance)
        elif evidence.layers is None and not self.failures and (is_blind or not standard.layer_noise):
            self._of_layers(layers, diverging, is_blind)
        if self.noisy and not is_vouched_for and (in_step or not evidence.strays.names()):
            self.doubts.append(
                f"B shows no fault, but is noisier than most INT8 models, and that may cost accuracy. "
                f"{self.noisy[-1]} Pass {self._remedy} to find out."
            )
        return Verdict(
            evidence,
            self.failures,
            self.doubts,
            self.notes,
            outputs,
            statistics,
            layers,
            tolerance,
            diverging[0] if diverging else None,
            self._allowed_changes(),
            is_blind,
            cause or (other_weights if self.failures else None),
        )
