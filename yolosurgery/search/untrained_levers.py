"""The levers that need no training: the input size and shape, INT8, exact rewrites, and fewer detection levels."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from yolosurgery.graph.engine import Draft
from yolosurgery.model.network import Network
from yolosurgery.model.weights import Weights
from yolosurgery.options import OptimizeOptions
from yolosurgery.rewrites.table import list_all_statuses
from yolosurgery.search.explorer import Explorer, Unavailable
from yolosurgery.search.goal import MIN_SPEED_GAIN
from yolosurgery.search.variants import Variant

_STEM_FORMS = ("conv", "focus", "conv2-3")  # a 7×7 is never faster than a 6×6


class UntrainedLevers:
    """Tries them in the order of what they usually gain. What is not available is added to `notes`."""

    def __init__(
        self, explorer: Explorer, options: OptimizeOptions, network: Network, has_preset: bool, notes: list[str]
    ) -> None:
        """`has_preset` says that the export applies its toolchain's exact rewrites, whatever the checkpoint has."""
        self._explorer = explorer
        self._options = options
        self._network = network
        self._tries_rewrites = options.allows("rewrites") and not has_preset
        self._notes = notes

    def run(self, on_first_results: Callable[[], None]) -> None:
        """Explore each lever. `on_first_results` is called once the sizes and INT8 have been tried."""
        explorer = self._explorer
        options = self._options
        variants = []
        if not options.int8:
            variants.append(Variant())
            explorer.explore(Variant())
        if options.int8 or (options.allows("int8") and not options.half):
            try:
                variants.append(self._explore_int8())
            except Unavailable:
                if options.int8:
                    raise
                refuser = "`export` or the cost function" if options.cost else "`export`"
                self._notes.append(f"INT8 was not tried, since {refuser} refuses it for this format and these options.")
        if explorer.is_settled:
            return
        on_first_results()

        size = (explorer.best.size if explorer.best else None) or explorer.ladders[0][0]
        fastest = max(variants, key=lambda variant: explorer.predict_speedup(variant, size))
        variant = explorer.best.variant if explorer.best else fastest
        if rewritten := self._fastest_of(variant, list(self._with_exact_rewrites(variant))):
            variant = rewritten
            self._explore_if_available(variant)
        for without_a_level in self._with_fewer_levels(variant):
            self._explore_if_available(without_a_level)
        if explorer.best is None:
            explorer.explore(variant, for_speed=True)  # for the nearest goal that can be met

    def _explore_if_available(self, variant: Variant) -> None:
        if not self._explorer.is_settled:
            with suppress(Unavailable):
                self._explorer.explore(variant)

    def _explore_int8(self) -> Variant:
        """Explore INT8, with the stem in floats if that is faster. Its 3 input channels suit INT8 kernels badly."""
        variant = Variant(int8=True, float_layers=tuple(self._options.float_layers or ()))
        self._explorer.measure(variant, self._explorer.ladders[0][0])
        if not self._options.int8:  # a device that needs INT8 needs it throughout
            variant = self._fastest_of(variant, [replace(variant, float_layers=(0,))]) or variant
        self._explorer.explore(variant)
        return variant

    def _fastest_of(self, current: Variant, others: Sequence[Variant]) -> Variant | None:
        """Return the fastest of the others, if it is measurably faster than `current`."""
        if not others:
            return None
        explorer = self._explorer
        is_best = explorer.best and explorer.best.variant == current
        size = explorer.best.size if explorer.best and is_best else explorer.ladders[0][0]
        current_speedup = explorer.time(current, size).speedup
        to_beat = MIN_SPEED_GAIN
        fastest = None
        with explorer.timing_against(current, size) as time:
            for variant in others:
                with suppress(Unavailable):
                    speed = time(variant, to_beat)
                    if speed.interval[0] > to_beat:
                        fastest = variant
                        to_beat = speed.speedup
                        explorer.expect(variant, size, current_speedup * speed.speedup)
        return fastest

    def _with_exact_rewrites(self, variant: Variant) -> Iterator[Variant]:
        """Yield the variant with each other stem. All of them get SPPF, which has fewer operations than SPP."""
        if not self._tries_rewrites:
            return
        statuses = list_all_statuses(Draft.from_weights(Weights(self._network)))
        applicable = {status.option for status in statuses if status.status == "applies"}
        if "--spp sppf" in applicable:
            variant = variant.with_changes(spp="sppf")
            yield variant
        if not self._options.int8:
            variant = replace(variant, float_layers=())  # another stem has enough channels for INT8
        for form in _STEM_FORMS:
            if f"--stem {form}" in applicable:
                yield variant.with_changes(stem=form)

    def _with_fewer_levels(self, variant: Variant) -> Iterator[Variant]:
        """Yield the variant without its finest detection level, and without its coarsest."""
        strides = tuple(sorted(int(stride) for stride in self._network.head.strides))
        if self._options.allows("levels") and len(strides) > 1:
            yield variant.with_changes(strides=strides[1:])
            yield variant.with_changes(strides=strides[:-1])
