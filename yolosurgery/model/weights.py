"""A model and its EMA: which of them predicts, and which trains."""

from collections.abc import Iterator
from dataclasses import dataclass

from yolosurgery.model.network import Network
from yolosurgery.results import Subject


@dataclass(frozen=True)
class Weights:
    """A model and the exponential moving average (EMA) of its weights. Iterating gives those that are present.

    One of the two may be absent: ultralytics, for one, saves only the EMA.
    """

    model: Network | None
    ema: Network | None = None

    @property
    def labelled(self) -> dict[Subject, Network]:
        """The networks that are present, under their labels in a report, with the model first."""
        both: dict[Subject, Network | None] = {"model": self.model, "EMA": self.ema}
        return {label: network for label, network in both.items() if network}

    def __iter__(self) -> Iterator[Network]:
        return iter(self.labelled.values())

    @property
    def trained(self) -> Network:
        """The network that the optimizer steps and train.py starts from: the model, or else the EMA."""
        return next(iter(self))

    @property
    def predicting(self) -> Network:
        """The network that YOLOv5 predicts with: the EMA, or else the model."""
        return self.ema or self.trained

    @property
    def non_ema(self) -> Network | None:
        """The model if there is also an EMA, which predicts in its place. Otherwise None."""
        return self.model if self.ema else None

    def clone(self) -> "Weights":
        """Return a copy with new modules around the same tensors."""
        model = self.model.clone() if self.model else None
        ema = self.ema.clone() if self.ema else None
        return Weights(model, ema)
