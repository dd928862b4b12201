"""`--data` beside `--recover`: the real mAP of the original and of the recovered model."""

from yolosurgery.backends.image_size import deployed_format, trained_size
from yolosurgery.backends.runner import Runner
from yolosurgery.data.dataset import Dataset
from yolosurgery.data.images import Size
from yolosurgery.data.reader import ImageReader
from yolosurgery.errors import RequestError
from yolosurgery.flags import flag
from yolosurgery.graph.interface import ClassSelection
from yolosurgery.options import RewriteOptions, StageProgress
from yolosurgery.parity.decoding.pairing import match_outputs
from yolosurgery.parity.evidence import AccuracyEvidence
from yolosurgery.parity.judge import judge_accuracy
from yolosurgery.parity.metrics.accuracy import MapEvaluator, MapMeter, compare_map, evaluate
from yolosurgery.parity.metrics.agreement import selected_names
from yolosurgery.report.findings import require_decided
from yolosurgery.results import Accuracy, SkippedImage


class Validator:
    """Scores the original at its trained size, and later the recovered model at the size of the recovery."""

    def __init__(
        self, options: RewriteOptions, original: Runner, size: Size, classes: ClassSelection, progress: StageProgress
    ) -> None:
        """Score the original now, so that a fault in the data set does not wait for the training."""
        assert options.data
        if original.metadata.task == "classify":
            raise RequestError(
                f"{flag('--data')} measures box mAP, which does not apply to a classifier. Leave it out."
            )
        self._names = selected_names(original, classes)
        self._size = size
        self._max_drop = options.max_map_drop
        self._progress = progress
        self.dataset = Dataset.read(options.data).adapt_to_model(
            original.metadata.names or [], original.metadata.classes
        )
        self._original, skipped = self._evaluate(original, classes, trained_size([original.metadata]) or size)

        against_itself = compare_map(self._original, self._original, self._names, self.dataset, self._max_drop)
        if self._max_drop is not None:
            images = len(self.dataset.images) - len(skipped)
            evidence = AccuracyEvidence(against_itself, images, len(skipped), reference="the original")
            require_decided(judge_accuracy(evidence), opening=f"{flag('--max-map-drop')} cannot be judged.")

    def validate(self, model: Runner, classes: ClassSelection) -> tuple[Accuracy, list[SkippedImage]]:
        """Return the mAP of the original and of `model`, and the images that had to be skipped."""
        evaluator, skipped = self._evaluate(model, classes, self._size)
        return compare_map(self._original, evaluator, self._names, self.dataset, self._max_drop), skipped

    def _evaluate(self, model: Runner, classes: ClassSelection, size: Size) -> tuple[MapEvaluator, list[SkippedImage]]:
        input_format = deployed_format([model.metadata], size)
        first_image = next(iter(ImageReader(dataset=self.dataset))).file.preprocess(input_format).tensor
        output = model.run(first_image)
        predictor = match_outputs(model, model, first_image, (output, output), (classes, classes)).a
        evaluator = MapEvaluator(predictor, input_format, MapMeter(self.dataset.map_classes_to_model(self._names)))
        skipped = evaluate([evaluator], self.dataset, lambda done, total: self._progress(done, total, "measuring mAP"))
        return evaluator, skipped
