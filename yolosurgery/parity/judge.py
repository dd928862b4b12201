"""The one judge. `convert`, `rewrite`, `export`, `verify` and `--repo` all gather evidence and bring it here.

A verdict has failures, which say that the models differ, and doubts, which say that the evidence cannot tell.
A comparison that could not have failed is a doubt, never a pass.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from yolosurgery.data import probes
from yolosurgery.errors import RunError, some_of
from yolosurgery.parity.accuracy_checks import map_failures, why_map_proves_little
from yolosurgery.parity.decoding.pairing import ModelPair, Predictor
from yolosurgery.parity.diagnosis import moved_masks, usual_mistake
from yolosurgery.parity.evidence import Differences, Evidence
from yolosurgery.parity.graph_checks import batch_failures, score_ceiling, size_failures
from yolosurgery.parity.metrics.confident_boxes import ENOUGH_IMAGES, SCOPE, SCORES
from yolosurgery.parity.metrics.errors import MIN_LAYER_SCALE, ErrorAccumulator, Tolerances, relative_error, tells_apart
from yolosurgery.parity.metrics.kernels import changed_kernel
from yolosurgery.parity.metrics.layer_errors import layer_errors
from yolosurgery.parity.metrics.layer_isolation import InStep, as_layers, compare_in_step
from yolosurgery.parity.metrics.statistics import CENTRES, CLASSES, OBJECTNESS, SIZES
from yolosurgery.parity.tolerances import PROFILES, UserTolerances
from yolosurgery.results import LayerDifference, Measure, Statistic

BLIND = "A's output barely depends on the image, as when untrained"
_LEADS = {"model": "B's", "head": "Given the same features, B's", SCOPE: "On the confident boxes, B's"}
_SPREAD = 10  # how far apart two sound fp32 runs may be, in units of one run's error
_LAST_BIT = 2**-23  # of an fp32 number, as a share of it
_WORTH_MEASURING = 100  # tolerances; a larger difference is never put down to rounding
_TOO_NOISY = 2  # limits; up to here, what may be rounding is a doubt, and labels can settle it
_ORDINARY_LAYER = 0.065  # the noise that an INT8 layer adds, over all of a model's layers
_ROUNDING_COST = 0.1  # of A's mAP. A larger loss settles no doubt, whatever --max-map-drop allows
_ENOUGH_ANSWERS = 100  # images, for a classifier's top answers to settle a doubt
_ENOUGH_LABELLED = 16  # images, for mAP to settle one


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
    map_failures_of_size: list[str]  # against A at its trained size, which is no difference between the models
    in_fp64: bool = False


def judge(gather: Callable[[torch.dtype], Evidence], user: UserTolerances | None = None) -> Verdict:
    """`gather` measures two models in the given arithmetic, which is fp32 unless that proves too coarse.

    A model, above all an untrained one, can amplify fp32 rounding past the tolerances, and would fail against itself
    on another processor. So a failure that A's own rounding explains is measured again in fp64, at the same tolerances.
    Where one side has no fp64, as with ONNX, that rounding sets the tolerances instead.
    """
    user = user or UserTolerances()
    evidence = gather(torch.float32)
    verdict = _Hearing(evidence, user).verdict()
    own = _own_rounding(verdict) if verdict.failures and user.box_tolerance is user.score_tolerance is None else {}
    if not own or evidence.pair is None:
        return verdict
    amount = ", ".join(f"its {name} by {error:.2g}" for name, error in own.items())
    note = f"This model amplifies fp32 rounding, which alone moves {amount}."
    if all(_runs_in_fp64(side, evidence.inputs[0]) for side in (evidence.pair.a, evidence.pair.b)):
        again = _Hearing(gather(torch.float64), user).verdict()
        return replace(again, in_fp64=True, notes=[*again.notes, f"{note} So the two were compared in fp64."])
    again = _Hearing(evidence, user, {name: _SPREAD * error for name, error in own.items()}).verdict()
    return replace(again, notes=[*again.notes, f"{note} Their tolerance is {_SPREAD} times that."])


def _runs_in_fp64(side: Predictor, images: Tensor) -> bool:
    runner = side.runner.with_dtype(torch.float64)
    try:
        return runner is not None and bool(runner.run(images[:1]))
    except RunError:
        return False


def _rounding_errors(side: Predictor, inputs: Sequence[Tensor], tolerances: Tolerances) -> dict[str, float]:
    """Return how far fp32 rounding moves each kind of one model's outputs, and its layers.

    That is its difference from itself in fp64, or on images that are changed in their last bit, whichever is larger.
    The second also serves for a graph, and for a fork whose code insists on fp32.
    """
    with_layers = side.runner.network is not None
    single = side.runner.with_dtype(torch.float32) or side.runner
    expected = [single.run(images, with_layers) for images in inputs]
    jitters = (_LAST_BIT * probes.noise(*images.shape, signed=True).sign() for images in inputs)
    variants = [[single.run(x + x * jitter, with_layers) for x, jitter in zip(inputs, jitters, strict=True)]]
    del single  # one copy of the weights at a time
    with suppress(RunError):
        if double := side.runner.with_dtype(torch.float64):
            variants.append([double.run(images, with_layers) for images in inputs])
    tally, in_layers = ErrorAccumulator(), [0.0]
    for outputs in variants:
        for images, one, other in zip(inputs, expected, outputs, strict=True):
            tally.add(side.read(other, images), side.read(one, images))
            in_layers += [relative_error(tensor, one.layers[n], MIN_LAYER_SCALE) for n, tensor in other.layers.items()]
    errors = {measure.name: measure.worst for measure in tally.measures(tolerances)}
    return {**errors, "confident boxes": errors.get("boxes", 0), "layers": max(in_layers)}


def _own_rounding(verdict: Verdict) -> dict[str, float]:
    """For each kind of output that is over its tolerance, the model's own fp32 error, if that explains them all."""
    evidence, pair = verdict.evidence, verdict.evidence.pair
    if pair is None or evidence.standard.precision != "fp32":
        return {}
    figures = [(m.name, m.worst, m.tolerance) for m in verdict.outputs]
    # A graph's layers are found by name, and only show where a failure starts. They decide if the outputs cannot.
    if verdict.is_blind or (pair.a.runner.network and pair.b.runner.network):
        figures += [("layers", layer.error, verdict.layer_tolerance) for layer in verdict.layers]
    over = [(name, error, limit) for name, error, limit in figures if limit is not None and not error <= limit]
    if not over or not all(error < _WORTH_MEASURING * limit for _, error, limit in over):
        return {}
    side = pair.b if pair.b.runner.network and not pair.a.runner.network else pair.a
    own = _rounding_errors(side, evidence.inputs, evidence.standard.tolerances)
    explained = all(error <= _SPREAD * own.get(_kind(name), 0) < math.inf for name, error, _ in over)
    return {_kind(name): own[_kind(name)] for name, _, _ in over} if explained else {}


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
        self.map_failures_of_size: list[str] = []  # B is A, but loses too much at this image size
        self._lost_too_much = False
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
        """Whether accuracy was measured well enough, and has held well enough, to vouch for B."""
        evidence = self.evidence
        accuracy, used, skipped = evidence.accuracy, evidence.images, evidence.skipped
        if accuracy is None:
            return _classifies(evidence) and used >= _ENOUGH_ANSWERS
        of_size = list(map_failures(evidence.accuracy_at_trained_size)) if evidence.accuracy_at_trained_size else []
        self.failures += map_failures(accuracy)
        self.map_failures_of_size = [] if self.failures else of_size
        if doubt := why_map_proves_little(accuracy, used, skipped):
            is_relied_on = skipped > used or self.user.max_map_drop is not None or self.standard.precision == "int8"
            (self.doubts if is_relied_on else self.notes).append(doubt)
            return False
        # A loose limit allows a loss. It does not show that rounding caused it.
        usual = PROFILES[self.standard.precision].map_drop
        changes = accuracy.overall.map50, accuracy.overall.map50_95
        self._lost_too_much = any(-change.difference > max(usual, _ROUNDING_COST * change.a) for change in changes)
        classes = evidence.pair.a.names if evidence.pair else None
        is_enough = used >= _ENOUGH_LABELLED and 3 * len(accuracy.classes) >= len(classes or ())
        return is_enough and not self._lost_too_much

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
        if pair.a.anchors:  # a merged model runs its sources' layers one after another, so they do not pair up
            return []
        runners = pair.a.runner, pair.b.runner
        # Looking into a file means loading it again, so that is left for when it matters.
        if not (self.failures or is_blind or all(runner.network for runner in runners)):
            return []
        first, second = (runner.run(self.evidence.inputs[0], with_layers=True).layers for runner in runners)
        if self.failures and not second:  # its layers have no names, but their values may tell where it starts
            second = as_layers(first, runners[1].run_with_conv_inputs(self.evidence.inputs[0]).layers)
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

    def _of_quantised_layers(self, pair: ModelPair, limit: float, is_vouched_for: bool) -> InStep | None:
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

    def _of_small_moves(self, pair: ModelPair) -> str | None:
        """Faults no larger than rounding, which show by a better fit. Gives the usual mistake, if it is one."""
        inputs = self.evidence.inputs[::-1]  # the worst one is the least typical
        self.failures += filter(None, [moved_masks(pair, inputs)])
        return usual_mistake(pair, inputs, "int8")

    def _of_kernels(self, pair: ModelPair, is_vouched_for: bool) -> str | None:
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
        if self._lost_too_much:
            return "--accuracy-only to verify, since B loses more mAP than rounding explains"
        if _classifies(self.evidence):
            return f"--images with {_ENOUGH_ANSWERS} or more of the model's kind"
        return f"--data with {_ENOUGH_LABELLED} images or more, and a third of the model's classes"

    def _of_graphs(self, pair: ModelPair) -> None:
        """What single images of one size, with only some classes in them, cannot show."""
        image, seen = self.evidence.inputs[0], self.evidence.highest_scores
        for side, other, label in ((pair.a, pair.b, "A"), (pair.b, pair.a, "B")):
            self.failures += batch_failures(side, image, self.standard)
            self.failures += size_failures(side, other, image)
            if seen is None:
                continue
            ceiling = score_ceiling(side, other, image, seen if side is pair.a else seen.flip(0), self._finds_nothing)
            if ceiling and ceiling.hides_detections:
                self.failures.append(f"{ceiling.sentence(label)}, so it loses their detections.")
            elif ceiling:
                self.doubts.append(
                    f"{ceiling.sentence(label)}, as if it were clipped, or calibrated on images without them. These "
                    "images do not show what that costs. Pass --images or --data with such objects."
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
                f"{self.noisy[-1]} Pass {self._remedy}."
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
            self.map_failures_of_size,
        )
