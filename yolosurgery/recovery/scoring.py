"""`--data` beside `--recover`: the real mAP of the original and of the result, and the gate on their difference."""

from yolosurgery.backends.image_size import deployed_format, trained_size
from yolosurgery.backends.runner import Runner
from yolosurgery.data.dataset import Dataset
from yolosurgery.data.images import Size
from yolosurgery.errors import RequestError, UndecidedError
from yolosurgery.flags import flag
from yolosurgery.graph.interface import ClassSelection
from yolosurgery.options import Recover, StageProgress
from yolosurgery.parity.accuracy_checks import map_failures, why_map_proves_little
from yolosurgery.parity.decoding.pairing import match_outputs
from yolosurgery.parity.metrics.accuracy import MapMeter, ScoredModel, compare_map, first_usable, score_models
from yolosurgery.parity.metrics.agreement import kept_names
from yolosurgery.results import Accuracy, SkippedImage


class Scorer:
    def __init__(
        self, wanted: Recover, original: Runner, size: Size, kept: ClassSelection, progress: StageProgress
    ) -> None:
        """Scores the original at its trained size now, so that a fault in the data does not wait for the training."""
        assert wanted.data
        if original.metadata.task == "classify":
            raise RequestError(f"{flag('--data')} measures box mAP, which a classifier has not. Leave it out.")
        self._names, self._size, self._gate = kept_names(original, kept), size, wanted.max_map_drop
        self.dataset = Dataset.read(wanted.data).for_model(original.metadata.names or [], original.metadata.classes)
        self._original, skipped = self._scored(original, kept, trained_size([original.metadata]) or size, progress)
        accuracy = compare_map(self._original, self._original, self._names, self.dataset, self._gate)
        used = len(self.dataset.images) - len(skipped)
        if self._gate is not None and (doubt := why_map_proves_little(accuracy, used, len(skipped), "the original")):
            raise UndecidedError(f"{flag('--max-map-drop')} cannot be judged. {doubt}")

    def _scored(
        self, model: Runner, kept: ClassSelection, size: Size, progress: StageProgress
    ) -> tuple[MapMeter, list[SkippedImage]]:
        form = deployed_format([model.metadata], size)
        images = first_usable(self.dataset, form)[1].tensor
        side = match_outputs(model, model, images, [model.run(images)] * 2, (kept, kept)).a
        scored = ScoredModel(side, form, MapMeter(size, self.dataset.model_indices(self._names)))
        skipped = score_models([scored], self.dataset, lambda done, total: progress(done, total, "measuring mAP"))
        return scored.meter, skipped

    def score(
        self, result: Runner, kept: ClassSelection, progress: StageProgress
    ) -> tuple[Accuracy, list[SkippedImage], str | None]:
        """Also gives a sentence if the drop is more than was allowed."""
        meter, skipped = self._scored(result, kept, self._size, progress)
        accuracy = compare_map(self._original, meter, self._names, self.dataset, self._gate)
        return accuracy, skipped, " ".join(map_failures(accuracy)) or None
