"""Shampoo against a tuned AdamW in distillation: `python -m benchmarks.optimizers PHOTOS`.

Prints the table of docs/benchmarks.md. PHOTOS is a folder of everyday photos for the COCO model to learn from, none of
them in coco128. Needs ../shared, and takes about an hour of one core.
"""

import sys
import tempfile
from functools import cache, partial
from pathlib import Path
from unittest import mock

import torch

import yolosurgery
from tests import material
from yolosurgery.recovery import distillation, trainer

STEPS = 600
LEARNING_RATES = (1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3)
FIRST_RATE = 1e-4


class AdamW:
    """torch's AdamW behind the interface of our optimizer, with the same warm-up and linear decay."""

    def __init__(self, model, lr):
        self.parameters = [parameter for parameter in model.root.parameters() if parameter.requires_grad]
        self._optimizer = torch.optim.AdamW(self.parameters, lr, betas=(0.9, 0.99), weight_decay=0.01)
        self._schedule = torch.optim.lr_scheduler.LambdaLR(
            self._optimizer, lambda step: min((step + 1) / 10, 1) * (1 - step / STEPS)
        )

    def adapt(self, activation_stats):
        """AdamW needs no statistics of the activations."""

    def step(self, gradients, rate, scale=1):
        for parameter, gradient in zip(self.parameters, gradients, strict=True):
            parameter.grad = gradient / scale
        self._optimizer.step()
        self._schedule.step()
        return True


class CachedRefit:
    """Runs the least-squares refit once, so that every optimizer starts from the same weights."""

    def __init__(self):
        self._refit = trainer.refit
        self._state = None

    def __call__(self, context, *arguments):
        if self._state is None:
            self._refit(context, *arguments)
            self._state = {name: tensor.clone() for name, tensor in context.student.root.state_dict().items()}
        context.student.root.load_state_dict(self._state)


def recover(name, options, lr, seed):
    """Run one recovery, with AdamW if it has a learning rate. Print a row, and return the last agreement."""
    optimizer = partial(AdamW, lr=lr) if lr else distillation.ShampooOptimizer
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(distillation, "ShampooOptimizer", optimizer):
        recovery = yolosurgery.convert(new=Path(folder) / "new.pt", steps=STEPS, seed=seed, **options).recovery
    label = f"AdamW, {lr:g}" if lr else "Shampoo"
    agreements = f"{recovery.curve[0].score:.1%} | {recovery.curve[-1].score:.1%}"
    print(f"| {name} | {label} | {seed} | {agreements} | {recovery.accuracy.overall.map50_95.b:.3f} |", flush=True)
    return recovery.curve[-1].score


def tune(score):
    """Return a learning rate that scores better than both of its neighbours."""
    index = LEARNING_RATES.index(FIRST_RATE)
    for direction in (1, -1):
        while 0 <= index + direction < len(LEARNING_RATES):
            if score(LEARNING_RATES[index + direction]) <= score(LEARNING_RATES[index]):
                break
            index += direction
    return LEARNING_RATES[index]


def compare(name, options):
    """Tune AdamW by the held-out agreement with one seed, then run both optimizers with another."""
    with mock.patch.object(trainer, "refit", CachedRefit()):
        recover(name, options, None, seed=0)
        best = tune(cache(lambda lr: recover(name, options, lr, seed=0)))
    with mock.patch.object(trainer, "refit", CachedRefit()):
        recover(name, options, None, seed=1)
        recover(name, options, best, seed=1)


def main(photos):
    torch.set_num_threads(1)
    crops = material.SHARED / "crops"
    cases = {
        "crops_n": ({"prune": 0.5, "recover": crops / "train" / "images"}, crops / "data.yaml"),
        material.YOLOV5N: ({"act": "relu", "recover": photos, "imgsz": 320}, material.SHARED / "coco128" / "data.yaml"),
    }
    print("| Model | Optimizer | Seed | Agreement after the refit | At the last step | mAP50-95 |")
    for name, (options, data) in cases.items():
        compare(name, {"old": material.checkpoint_path(name), "data": data, **options})


if __name__ == "__main__":
    main(sys.argv[1])
