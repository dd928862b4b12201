"""`--data` beside `--recover`: the real mAP of the original and of the result, and the gate on their difference."""

import math
import os
from dataclasses import replace

from yolosurgery.backends.runner import Runner
from yolosurgery.data.dataset import Dataset, label_path
from yolosurgery.data.images import Size
from yolosurgery.errors import RequestError, UndecidedError
from yolosurgery.graph.interface import Kept
from yolosurgery.options import Progress, Recover, Stages
from yolosurgery.parity.judge import map_failures, why_map_proves_little
from yolosurgery.parity.standards import UserTolerances
from yolosurgery.parity.verification import VerificationRun
from yolosurgery.results import Accuracy, SkippedImage

_TRIED = 64  # labelled images, before the work


class Scorer:
    def __init__(self, wanted: Recover, original: Runner, size: Size, kept: Kept, progress: Stages) -> None:
        """Tries the data set on the original, so that a fault in it does not wait for the end of the training."""
        assert wanted.data
        self.dataset, self._gate = Dataset.read(wanted.data), wanted.max_map_drop
        self._original, self._size, self._kept = original, size, kept
        if original.facts.task == "classify":
            raise RequestError("--data measures box mAP, which a classifier has not. Leave it out.")
        labelled = [image for image in self.dataset.images if os.path.isfile(label_path(image))]
        # Only all of the images can tell whether a gate could close, or whether any label is of a class that is left.
        is_enough = self._gate is None and not kept
        tried = (
            replace(self.dataset, images=labelled[:: math.ceil(len(labelled) / _TRIED)]) if is_enough else self.dataset
        )
        self._measured(original, kept, tried, lambda done, total: progress(done, total, "trying the data set"))

    def _measured(
        self, other: Runner, kept: Kept, dataset: Dataset, progress: Progress
    ) -> tuple[Accuracy, list[SkippedImage]]:
        user = UserTolerances(max_map_drop=self._gate)
        run = VerificationRun(self._original, other, self._size, user, (self._kept, kept))
        evidence = run.gather([], dataset, progress)
        assert evidence.accuracy
        accuracy = replace(evidence.accuracy, max_drop=math.inf if self._gate is None else self._gate)
        if self._gate is not None and (
            doubt := why_map_proves_little(accuracy, evidence.images, evidence.skipped, "the original")
        ):
            raise UndecidedError(f"--max-map-drop cannot be judged. {doubt}")
        return accuracy, run.skipped

    def score(self, result: Runner, kept: Kept, progress: Stages) -> tuple[Accuracy, list[SkippedImage], str | None]:
        """Also gives a sentence if the drop is more than was allowed."""
        accuracy, skipped = self._measured(
            result, kept, self.dataset, lambda done, total: progress(done, total, "measuring mAP")
        )
        return accuracy, skipped, " ".join(map_failures(accuracy)) or None
