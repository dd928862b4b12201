"""From a comparison's figures to its failures. A check that could not have failed does not count as passed."""

from dataclasses import dataclass, replace
from functools import cached_property

from torch import Tensor

from yolosurgery.comparison import alignment
from yolosurgery.comparison.diagnosis import diagnose
from yolosurgery.comparison.standards import Limits
from yolosurgery.nn.network import has_stock_root, head_of, sources
from yolosurgery.parity import rounding
from yolosurgery.parity.subject import ModuleSubject, Subject
from yolosurgery.parity.tensors import describe_excess, tells_apart
from yolosurgery.results import Verification

_BLIND = "A's output barely depends on the image, as when untrained"


@dataclass
class Verdict:
    """Adds failures, notes and the layer comparison to `result`. `images` are the worst ones, worst first."""

    a: Subject
    b: Subject
    result: Verification
    images: list[Tensor]
    limits: Limits

    @cached_property
    def _own_rounding(self) -> dict[str, float]:
        """Empty where it does not count: beside coarser arithmetic, and under the user's own tolerances."""
        networks = [subject.network for subject in (self.a, self.b) if isinstance(subject, ModuleSubject)]
        is_default = self.limits.box_tolerance is None and self.limits.score_tolerance is None
        if not (networks and is_default and self.result.precision == "fp32"):
            return {}
        return rounding.rounding_errors(networks[0], self.images)

    def _raised(self, name: str, error: float, tolerance: float) -> float:
        """No implementation can be held closer to a model than fp32 itself comes."""
        if not tolerance < error < rounding.WORTH_MEASURING * tolerance:
            return tolerance
        own = self._own_rounding.get(name, 0)
        if error > rounding.SPREAD * own:
            return tolerance
        self.result.notes.append(
            f"This model amplifies fp32 rounding, as untrained ones do: its {name} differ from their own in fp64 by "
            f"{own:.2g}. Their tolerance is {rounding.SPREAD} times that."
        )
        return rounding.SPREAD * own

    def _of_tensors(self) -> list[str]:
        self.result.outputs = [
            m if m.tolerance is None else replace(m, tolerance=self._raised(m.name, m.worst, m.tolerance))
            for m in self.result.outputs
        ]
        return [f"The {describe_excess(measure)}." for measure in self.result.outputs if not measure.passed]

    def _of_detections(self) -> list[str]:
        found, is_int8 = self.result.detections, self.result.precision == "int8"
        if is_int8 and self.a.facts.task == "segment":
            self.result.notes.append("An INT8 model is judged by its boxes. Its masks are reported, but not judged.")
        if found and found.counts.changed > found.allowed_changes:
            return [
                f"The detections differ: {found.counts.lost} lost, {found.counts.gained} gained and "
                f"{found.counts.relabelled} relabelled, with {found.allowed_changes} changes allowed."
            ]
        if is_int8 and not (found and found.counts.matched):
            return ["An INT8 model is judged by its detections, and there were none. Pass --images or --data."]
        return []

    def _of_accuracy(self) -> list[str]:
        accuracy, skipped = self.result.accuracy, len(self.result.skipped_images)
        if accuracy is None:
            return []
        if skipped > self.result.images:
            return [f"{skipped} of the {skipped + self.result.images} images were skipped, so the mAP proves little."]
        if accuracy.overall.map50.a <= accuracy.max_drop:
            remark = f"A's mAP50 is only {accuracy.overall.map50.a:.4f}, so it could not drop. Is this its data set?"
            if self.limits.max_map_drop is not None and accuracy.max_drop < 1:
                return [remark]
            self.result.notes.append(remark)
        return [
            f"{name} drops by {-figure.difference:.4f}, more than the {accuracy.max_drop:g} allowed."
            for name, figure in (("mAP50", accuracy.overall.map50), ("mAP50-95", accuracy.overall.map50_95))
            if -figure.difference > accuracy.max_drop
        ]

    def _compare_layers(self) -> None:
        result, networks = self.result, (self.a.network, self.b.network)
        if result.layer_tolerance is None:
            return
        layers = alignment.layer_errors(networks, *(side.trace(self.images[0]).layers for side in (self.a, self.b)))
        worst = max((layer.error for layer in layers), default=0)
        result.layer_tolerance = tolerance = self._raised("layers", worst, result.layer_tolerance)
        if all(network is not None for network in networks):
            result.changes = alignment.changed_blocks(*networks, layers, tolerance)
        rewritten = {change.layers[-1] for change in result.changes}
        result.layers = [replace(layer, rewritten=layer.layer in rewritten) for layer in layers]
        result.first_divergence = next((layer for layer in result.layers if layer.error > tolerance), None)

    def _of_layers(self, is_blind: bool) -> list[str]:
        """For when the outputs agree."""
        result, network = self.result, self.a.network
        if is_blind and not result.layers:
            return [f"{_BLIND}, so agreeing with it proves nothing."]
        if result.first_divergence is None:
            result.notes += [f"{_BLIND}, so the verdict rests on the layers."] * is_blind
            return []
        if is_blind:
            return [f"{_BLIND}, so the layers decide, and they differ."]
        feeding = sources(head_of(network).f, len(network.model) - 1) if has_stock_root(network) else []
        if any(layer.error > (result.layer_tolerance or 0) for layer in result.layers if layer.layer in feeding):
            return ["The outputs agree on these images, but the features that the head reads differ."]
        result.notes.append(f"Layer {result.first_divergence.layer} differs, but the models agree again after it.")
        return []

    def reach(self) -> None:
        image = self.images[0]
        failures = [*self._of_tensors(), *self._of_detections(), *self._of_accuracy()]
        is_blind = not failures and not tells_apart(self.a(image), self.a(1 - image.flip(2, 3)))
        # Looking into an ONNX graph means loading it again, so that is left for when it matters.
        if failures or is_blind or "onnx" not in (self.a.info.format, self.b.info.format):
            self._compare_layers()
        failures = failures or self._of_layers(is_blind)
        if failures:
            self.result.likely_cause = diagnose(self.a, self.b, image, self.result.first_divergence)
        self.result.failures += failures
