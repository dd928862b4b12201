"""A model and its EMA: which of them predicts, and which trains."""

from collections.abc import Iterator
from dataclasses import dataclass

from yolosurgery.model.network import Network
from yolosurgery.results import Subject


@dataclass(frozen=True)
class Weights:
    """Either may be absent, as ultralytics saves only the EMA, but not both."""

    model: Network | None
    ema: Network | None = None

    @property
    def labelled(self) -> dict[Subject, Network]:
        both: dict[Subject, Network | None] = {"model": self.model, "EMA": self.ema}
        return {label: network for label, network in both.items() if network}

    def __iter__(self) -> Iterator[Network]:
        return iter(self.labelled.values())

    @property
    def trained(self) -> Network:
        """The one that the optimizer steps, and that train.py starts from."""
        return next(iter(self))

    @property
    def predicting(self) -> Network:
        return self.ema or self.trained

    @property
    def raw(self) -> Network | None:
        """The model, if it is not the one that predicts."""
        return self.model if self.ema else None

    def clone(self) -> "Weights":
        return Weights(self.model and self.model.clone(), self.ema and self.ema.clone())
