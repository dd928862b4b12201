"""Measuring what a model's channels cost in a runtime, by timing some pruned architectures and fitting a line."""

import random
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np

from yolosurgery.flags import Label
from yolosurgery.graph import engine
from yolosurgery.graph.engine import Draft
from yolosurgery.model.network import Network
from yolosurgery.model.weights import Weights
from yolosurgery.options import ChannelPrices
from yolosurgery.options.prices import MULTIPLES
from yolosurgery.rewrites import prune
from yolosurgery.rewrites.pruning_planner import PruningPlanner
from yolosurgery.rewrites.pruning_space import Architecture, PruningSpace

_ACTIVATION_COSTS = (10, 0, 40, 160)  # the likeliest first


class TimeModel(NamedTuple):
    """How a model's time falls as it is pruned."""

    prices: ChannelPrices
    time_per_mac: float  # the fraction of the time that is saved, over the fraction of the MACs that is removed


def sample_architectures(space: PruningSpace) -> Iterator[Architecture]:
    """Yield architectures that tell the prices apart.

    They narrow the layers with large feature maps, those with small ones, or both, to widths that are multiples of 8
    only, of 16 only, or of 32.
    """
    rng = random.Random(0)
    strides = {group: space.trace.output_strides[group[0]] for group in space.width_groups}
    middle = float(np.median(list(strides.values()) or [0]))
    parts = {
        "early": [group for group, stride in strides.items() if stride < middle],
        "late": [group for group, stride in strides.items() if stride >= middle],
        "all": list(strides),
    }
    for part, multiple in (("early", 8), ("early", 16), ("late", 8), ("late", 16), ("late", 32), ("all", 16)):
        architecture = space.full
        for group in parts[part]:
            steps = space.narrowing_steps(group, space.full)
            fitting = [step for step in steps if np.gcd(min(step.values()), MULTIPLES[-1]) == multiple]
            if fitting:
                architecture = architecture.with_widths(rng.choice(fitting[:2]))
        if architecture != space.full:
            yield architecture
    yield space.smallest


def fit_time_model(space: PruningSpace, architectures: Sequence[Architecture], times: Sequence[float]) -> TimeModel:
    """Return the prices that best predict the `times`, which are fractions of the unpruned model's."""
    saved_times = 1 - np.array(times)
    fits = []
    for multiple, activation_cost in product(MULTIPLES, _ACTIVATION_COSTS):
        prices = ChannelPrices(multiple, activation_cost)
        full_price = space.workload(space.full, multiple).price(prices)
        saved = np.array([1 - space.workload(each, multiple).price(prices) / full_price for each in architectures])
        slope = float(saved @ saved_times / max(saved @ saved, 1e-12))
        fits.append((float(np.square(saved_times - slope * saved).sum()), TimeModel(prices, slope)))
    return min(fits, key=lambda fit: fit[0])[1]


def measure_time_model(network: Network, space: PruningSpace, relative_time: Callable[[Network], float]) -> TimeModel:
    """Fit a time model. `relative_time` returns a pruned copy's time as a fraction of the network's."""
    planner = PruningPlanner(space, prune.WeightImportance(network), ChannelPrices())
    label = Label("--prune")
    architectures = list(sample_architectures(space))
    times = []
    for architecture in architectures:
        draft = Draft.from_weights(Weights(network).clone())
        outcomes = engine.survey(draft, partial(prune.plan, selection=planner.select(architecture)))
        engine.apply(draft, engine.accept_edits(draft, outcomes, label), label)
        times.append(relative_time(draft.weights.predicting))
    return fit_time_model(space, architectures, times)
