"""The search's decisions, on candidates whose speed and accuracy follow known formulas."""

import math
from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from tests import synthetic, tiny
from yolosurgery.model.network import Network
from yolosurgery.options import ChannelPrices
from yolosurgery.rewrites.pruning_space import PruningSpace
from yolosurgery.search import prices
from yolosurgery.search.builder import Converted
from yolosurgery.search.clock import Clock
from yolosurgery.search.explorer import Explorer
from yolosurgery.search.goal import Goal
from yolosurgery.search.results import list_candidates, notes_on_passed_over
from yolosurgery.search.sizes import Sizes, area
from yolosurgery.search.trained_levers import TrainedLevers, choose_relu_layers
from yolosurgery.search.training_plans import Planner, ReluOption
from yolosurgery.search.variants import Speed, Trial, Variant

TRAINED = (640, 640)
INT8 = Variant(int8=True)


def speed(speedup, margin=0.0):
    return Speed(100 / speedup, speedup, (speedup - margin, speedup + margin))


def trial(speedup, drop, limit=math.inf, size=TRAINED, margin=0.0):
    return Trial(Variant(), size, speed(speedup, margin), synthetic.accuracy(0.6, 0.6 - drop, limit), file_bytes=1)


class World:
    """Stands for the builder, the meter and the scorer. Unknown to the search, a fifth of the time is fixed."""

    def __init__(self, limit=math.inf, photo=(500, 500), small_class_dies_below=0):
        self.sizes = Sizes(TRAINED, 32, [photo])
        self.limit = limit
        self.small_class_dies_below = small_class_dies_below

    def speedup(self, variant, size):
        return (1.5 if variant.int8 else 1) / (0.2 + 0.8 * area(size) / area(TRAINED))

    def drop(self, variant, size):
        return 0.25 * (1 - self.sizes.zoom(size)) ** 2 + 0.003 * variant.int8

    def write(self, variant, size, **_):
        return nullcontext(SimpleNamespace(runner=variant, file_bytes=1))

    def convert(self, changes):
        return Converted("old.pt", None)

    def measure(self, graph, size, threshold=None):
        return speed(self.speedup(graph.runner, size))

    def compare(self, variant, size):
        after = 0.6 - self.drop(variant, size)
        small = synthetic.class_accuracy("small", 100, 0.6, after * (max(size) >= self.small_class_dies_below))
        return synthetic.accuracy(0.6, after, self.limit, [small, synthetic.class_accuracy("large", 100, 0.6, after)])

    compare_resized = compare

    def gain_from_confidence(self, size):
        return 0

    def search(self, speedup):
        ladders = self.sizes.ladders(may_shrink=True, may_reshape=True)
        explorer = Explorer(Goal(speedup, False), self, self, self, self.sizes, ladders, Clock(10, None))
        for variant in (Variant(), INT8):
            explorer.explore(variant)
        self.all = [(variant, size) for variant in (Variant(), INT8) for ladder in ladders for size in ladder]
        return explorer


@pytest.mark.parametrize("photo", [(500, 500), (480, 640), (1080, 1920)])
@pytest.mark.parametrize("goal", [1.3, 2, 3])
def test_a_speed_goal_gets_the_least_loss_in_few_trials(photo, goal):
    world = World(photo=photo)
    explorer = world.search(goal)
    least = min(world.drop(*each) for each in world.all if world.speedup(*each) >= goal)
    assert explorer.best.speed.speedup >= goal
    assert explorer.best.drop <= least + 0.002
    assert len(explorer.trials) <= 8


@pytest.mark.parametrize("photo", [(500, 500), (1080, 1920)])
@pytest.mark.parametrize("limit", [0.002, 0.01, 0.05])
def test_an_accuracy_goal_gets_the_most_speed(photo, limit):
    world = World(limit, photo)
    explorer = world.search(None)
    most = max(world.speedup(*each) for each in world.all if world.drop(*each) <= limit)
    assert explorer.best.drop <= limit
    assert explorer.best.speed.speedup >= most / 1.04


@pytest.mark.parametrize("photo", [(500, 500), (1080, 1920)])
def test_a_speed_goal_follows_a_gain_to_the_most_accurate_size(photo):
    world = World(photo=photo)
    world.drop = lambda variant, size: (world.sizes.zoom(size) - 0.45) ** 2 - 0.55**2 + 0.003 * variant.int8
    explorer = world.search(2)
    assert explorer.best.drop <= min(world.drop(*each) for each in world.all) + 0.005
    assert len(explorer.trials) <= 12


def test_a_size_that_kills_one_class_is_never_chosen():
    assert World(0.1).search(None).best.size < (448, 448)
    assert World(0.1, small_class_dies_below=448).search(None).best.size == (448, 448)
    explorer = World(small_class_dies_below=448).search(4)
    assert explorer.best is None
    assert "'small'" in explorer.goal.why_unusable(explorer.trials[-1])


def test_a_speedup_counts_only_if_its_whole_interval_does():
    goal = Goal(2, False)
    assert goal.is_met_by(trial(2.1, 0.01, margin=0.05))
    assert not goal.is_met_by(trial(2.1, 0.01, margin=0.15))


def test_the_simpler_candidate_wins_within_the_noise():
    first = trial(2, 0.011)
    assert Goal(2, False).best_of([first, trial(2, 0.010)]) is first
    assert Goal(2, False).best_of([first, trial(2, 0.005)]) is not first


@pytest.mark.parametrize(("speedup", "better"), [(2, (2.2, 0.0105)), (None, (2.01, 0.005))])
def test_a_tie_goes_to_a_candidate_that_is_better_in_both_ways(speedup, better):
    first = trial(2, 0.011)
    assert Goal(speedup, False).best_of([first, trial(*better)]) is not first


@pytest.mark.parametrize(("drop", "is_a_tie"), [(0.014, True), (0.016, False)])
def test_a_tie_in_accuracy_goes_to_the_larger_input(drop, is_a_tie):
    small, large = trial(2.3, 0.013, size=(384, 512)), trial(2.1, drop, size=(448, 576))
    for trials in ([small, large], [large, small]):
        assert Goal(2, False).best_of(trials) is (large if is_a_tie else small)


def test_ties_neither_add_up_nor_go_to_a_candidate_with_fewer_levels():
    small, medium, large = (
        trial(2.1, drop, size=(side, side)) for side, drop in ((416, 0.01), (512, 0.0115), (640, 0.013))
    )
    assert Goal(2, False).best_of([small, medium, large]) is medium
    medium.variant = Variant().with_changes(strides=(16, 32))
    assert Goal(2, False).best_of([medium, small]) is small


@pytest.mark.parametrize(("drop", "is_chosen"), [(-0.005, False), (-0.03, True)])
def test_higher_confidence_wins_only_with_a_clear_gain(drop, is_chosen):
    small, large = trial(2.1, drop, size=(448, 448)), trial(2.1, 0.01, size=(576, 576))
    small.gain_from_confidence = 0.03 - drop
    explorer = SimpleNamespace(goal=Goal(2, False), trials=[small, large])
    best = explorer.goal.best_of(explorer.trials)
    assert best is (small if is_chosen else large)
    assert [note[:6] for note in notes_on_passed_over(explorer, best)] == ([] if is_chosen else ["448 px"])


@pytest.mark.parametrize(("drop", "is_chosen"), [(0.004, True), (0.008, False)])
def test_higher_confidence_counts_against_a_candidate_with_fewer_levels(drop, is_chosen):
    small, fewer_levels = trial(3.1, drop, size=(512, 512)), trial(3.1, 0.003)
    small.gain_from_confidence = 0.01
    fewer_levels.variant = Variant().with_changes(strides=(16, 32))
    assert Goal(3, False).best_of([small, fewer_levels]) is (small if is_chosen else fewer_levels)


def test_a_short_trial_is_not_worth_having_beside_its_trained_model():
    baseline, short, trained = trial(1, 0), trial(2.2, 0.05), trial(2.2, 0.02)
    explorer = Mock(goal=Goal(2, False), trials=[baseline, short, trained])
    assert [each.is_worth_having for each in list_candidates(explorer, baseline, None)] == [True, False, True]


def test_the_nearest_candidate_is_usable():
    usable = trial(3, 0.1)
    assert Goal(9, False).nearest_of([trial(2, 0.01), usable, trial(8, 0.5)]) is usable
    closest = trial(1.5, 0.01, limit=0.001)
    assert Goal(None, False).nearest_of([trial(1, 0, limit=0.001), closest, trial(2, 0.02, limit=0.001)]) is closest


def test_shapes_follow_the_photos():
    def ladders(photos, **levers):
        return Sizes(TRAINED, 32, photos).ladders(**{"may_shrink": True, "may_reshape": True, **levers})

    (wide,) = ladders([(1080, 1920)])
    assert wide[0] == TRAINED
    assert all(height < width for height, width in wide[1:])
    assert ladders([(1920, 1080)], may_shrink=False) == [[TRAINED, (640, 384), (640, 352)]]
    for squares in (ladders([(500, 500)]), ladders([(1080, 1920)], may_reshape=False), ladders([(3, 4), (4, 3)])):
        assert squares == [[(side, side) for side in range(640, 159, -32)]]
    assert ladders([(1080, 1920)], may_shrink=False, may_reshape=False) == [[TRAINED]]


def test_training_is_planned_only_where_it_can_win():
    def propose(drop_of_best):
        best = trial(2.2, drop_of_best, size=(448, 448))
        return Planner(Goal(2, False), [], 0.5).propose([best, trial(1.6, 0.004, size=(512, 512))], best)

    assert propose(0.008) is None
    plan = propose(0.05)
    assert plan.base.size == (512, 512)
    assert 2 < plan.speedup < 2.1


def test_a_bad_trial_ends_the_plans():
    best = trial(2.2, 0.03, size=(448, 448))
    bases = [best, trial(1.6, 0.004)]
    for drop_in_trial, is_trained in ((0.03, True), (0.2, False)):
        planner = Planner(Goal(2, False), [], 0.5)
        plan = planner.propose(bases, best)
        assert not planner.is_tried(plan)
        planner.learn(plan, trial(2.05, drop_in_trial))
        assert planner.is_tried(plan)
        assert (planner.propose(bases, best) is not None) == is_trained


def test_relu_is_planned_where_it_pays():
    base = trial(1, 0)

    def relu_of(*options):
        return Planner(Goal(2, False), options, 0.5).propose([base], None).relu

    early, everywhere = ReluOption((0, 1), 0.2, 1.5), ReluOption(None, 1, 1.55)
    assert relu_of(early, everywhere) is early
    assert relu_of(early._replace(speedup=1.05), everywhere._replace(speedup=2.1)).layers is None
    (fewest, share), *more, last = choose_relu_layers(Network(tiny.model()), left_out=[0])
    assert fewest == (1,) and share < 0.2
    assert more and all(0 not in layers and 1 in layers for layers, _ in more)
    assert last == (None, 1)


def test_pruning_that_saves_little_time_gives_way_to_relu():
    bases = [trial(1.8, 0.02)]
    relu = ReluOption((1, 2, 3, 4), 0.6, 1.2)
    assert Planner(Goal(2, False), [relu], 0.5, time_per_mac=0.85).propose(bases, None).relu is None
    assert Planner(Goal(2, False), [relu], 0.5, time_per_mac=0.3).propose(bases, None).relu is relu


def test_relu_that_was_too_slow_in_its_trial_is_not_planned_again():
    bases = [trial(1.8, 0.02)]
    few, many = ReluOption((1, 2), 0.2, 1.2), ReluOption(None, 1, 1.4)
    planner = Planner(Goal(2, False), [few, many], max_saving=0)
    plan = planner.propose(bases, None)
    assert plan.relu is few
    planner.learn(plan, trial(1.95, 0.03))
    assert planner.propose(bases, None).relu is many


@pytest.mark.parametrize(
    ("speedup_in_trials", "margin", "trials", "trained"),
    [(2.1, 0.01, 1, 1), (1.9, 0.01, 3, 0), (2.03, 0.01, 3, 0), (2.03, 0, 1, 1)],
    ids=["fast", "slow", "within the drift of a timing", "an exact cost"],
)
def test_a_pruned_model_is_trained_only_if_its_trial_was_fast_enough(speedup_in_trials, margin, trials, trained):
    best = trial(2.4, 0.05, size=(448, 448))
    levers = TrainedLevers(
        Mock(goal=Goal(2, False), best=best, is_settled=False), Mock(device="cpu"), Mock(), Mock(), []
    )
    levers._options.allows = lambda lever: lever != "relu"
    levers._explorer.sizes.trained = TRAINED
    levers._clock.remaining = 600
    levers._space = Mock(max_fraction=0.8)
    levers._time_model = prices.TimeModel(ChannelPrices(), 0.85)
    levers._measure_bases = lambda: [best, trial(1.8, 0.01)]
    levers._try = Mock(return_value=trial(speedup_in_trials, 0.015, margin=margin))
    levers._train = Mock()
    levers.run(baseline_seconds=0.001)
    assert (levers._try.call_count, levers._train.call_count) == (trials, trained)


@pytest.mark.parametrize("planted", [ChannelPrices(8, 0), ChannelPrices(16, 40), ChannelPrices(32, 160)], ids=str)
def test_prices_are_found_from_times(planted):
    space = PruningSpace(Network(tiny.model(width_multiple=4.0)))
    architectures = list(prices.sample_architectures(space))

    def price(architecture):
        return space.workload(architecture, planted.multiple).price(planted)

    times = [0.2 + 0.8 * price(each) / price(space.full) for each in architectures]
    assert prices.fit_time_model(space, architectures, times) == (planted, pytest.approx(0.8))
