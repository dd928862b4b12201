"""Two runners made comparable: one input for both, each one's layout, and which class is which."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from yolosurgery.backends.runner import Facts, Output, Runner
from yolosurgery.data.class_names import pair_names
from yolosurgery.data.images import ImageSize, InputFormat
from yolosurgery.errors import InputError, RequestError
from yolosurgery.nn.widths import round_up
from yolosurgery.parity.arrangements import Arrays
from yolosurgery.parity.differences import distance
from yolosurgery.parity.layouts import Layout, is_in_unit_range, plain_layout, recognise
from yolosurgery.parity.prediction import Prediction

Kept = Sequence[int] | None
_CLEARLY_CLOSER = 2  # for an unusual layout to be preferred


def input_format(models: Sequence[Facts], wanted: ImageSize | None) -> InputFormat:
    is_classifier = all(facts.task == "classify" for facts in models)
    stride = int(min(max(32, *(facts.largest_stride or 0 for facts in models)), 1024))
    asked = (wanted, wanted) if isinstance(wanted, int) else wanted
    if asked is not None and (len(asked) != 2 or not all(type(side) is int and 0 < side <= 8192 for side in asked)):
        raise RequestError("--imgsz takes a size in pixels up to 8192, or a height and a width such as 384,640.")
    sides = []
    for axis in (0, 1):
        needed = {side for facts in models if (side := facts.fixed_size[axis])} | ({asked[axis]} if asked else set())
        if len(needed) > 1:
            raise RequestError(
                f"The models must get the same image, but its {('height', 'width')[axis]} would have to be "
                f"{' and '.join(map(str, sorted(needed)))}. Leave out --imgsz, or export at one size."
            )
        sides.append(needed.pop() if needed else round_up(224 if is_classifier else 640, stride))
    if any(side % stride for side in sides) and not is_classifier:
        nearest = ",".join(dict.fromkeys(str(round_up(side, stride)) for side in sides))
        raise RequestError(f"The image size must be a multiple of the stride, {stride}. Use --imgsz {nearest}.")
    is_fixed = any(any(facts.fixed_size) for facts in models)
    return InputFormat((sides[0], sides[1]), models[0].channels, None if is_fixed else stride, is_classifier)


def shared_classes(a: Facts, b: Facts) -> tuple[Kept, Kept]:
    """Each side's classes to compare, in step, if one has only some of the other's or has them in another order."""
    if not a.names or not b.names or (len(a.names), len(b.names)) != (a.classes, b.classes):
        return None, None
    pairs = pair_names(a.names, b.names)
    is_in_step = len(a.names) == len(b.names) and all(first == second for first, second in pairs.items())
    if len(pairs) < min(len(a.names), len(b.names)) or is_in_step:
        return None, None
    return list(pairs), list(pairs.values())


@dataclass(frozen=True)
class Side:
    runner: Runner
    layout: Layout
    kept: Kept = None

    def read(self, output: Output, images: Tensor) -> Prediction:
        prediction = self.layout.read(output.arrays, (images.shape[2], images.shape[3]))
        has_them = prediction.classes is not None and max(self.kept or [0]) < prediction.classes.shape[-1]
        return prediction.keeping(self.kept) if has_them else prediction

    def __call__(self, images: Tensor) -> Prediction:
        return self.read(self.runner.run(images), images)

    @property
    def names(self) -> list[str] | None:
        names = self.runner.facts.names
        return [names[index] for index in self.kept] if names and self.kept else names


@dataclass(frozen=True)
class Pair:
    a: Side
    b: Side
    further: Sequence["Pair"] = ()  # for a file that gives its predictions more than once
    unread: Sequence[str] = ()  # a file's outputs that belong to no layout

    def with_runners(self, a: Runner, b: Runner) -> "Pair":
        further = [pair.with_runners(a, b) for pair in self.further]
        return replace(self, a=replace(self.a, runner=a), b=replace(self.b, runner=b), further=further)


def _own_arrays(runner: Runner, arrays: Arrays) -> Arrays:
    """A model's own forward also returns what its loss needs, which is no prediction."""
    items = list(arrays.items())
    if runner.network is None or runner.facts.task == "unknown":
        return arrays
    if runner.facts.task == "classify":
        return dict(items[-1:])
    return dict(items[:1] if runner.facts.bins is not None else items)


def _unreadable(runner: Runner, arrays: Arrays, other: Facts) -> InputError:
    shapes = ", ".join("×".join(map(str, array.shape)) for array in list(arrays.values())[:8])
    advice = "If NMS or other post-processing is built in, export it without; or use `yolosurgery export`."
    if any(array.ndim > 3 for array in arrays.values()) and other.anchors is None and runner.facts.anchors is None:
        advice = "If they are raw heads, no anchors that fit them are known: compare it with its .pt."
    expected = f" for {other.classes} class{'es' * (other.classes != 1)}" if other.classes else ""
    return InputError(
        f"{runner.info.path}: its outputs ({shapes}) are in no layout that we can read{expected}. {advice}"
    )


def _plain_pair(runners: Sequence[Runner], outputs: Sequence[Arrays], unknown: int) -> Pair:
    """`unknown` is the side that has no layout. Its own code says what it returns; a file has to match that."""
    count = min(map(len, outputs))
    shapes = [[array.shape for array in list(arrays.values())[:count]] for arrays in outputs]
    files = [index for index in (unknown, 1 - unknown) if runners[index].network is None]
    if files and (files[0] == unknown and runners[1 - unknown].facts.task != "unknown" or shapes[0] != shapes[1]):
        raise _unreadable(runners[files[0]], outputs[files[0]], runners[1 - files[0]].facts)
    has_boxes = count > 0 and len(shapes[0][0]) == 3 and any(runner.facts.strides for runner in runners)
    a, b = (Side(r, plain_layout(list(o)[:count], has_boxes)) for r, o in zip(runners, outputs, strict=True))
    return Pair(a, b)


def pair_up(
    a: Runner, b: Runner, images: Tensor, outputs: Sequence[Output], kept: tuple[Kept, Kept] | None = None
) -> Pair:
    """Find both layouts from `outputs`, which are for `images`. Classes pair by name unless `kept` says how."""
    runners, size = (a, b), (images.shape[2], images.shape[3])
    classes = kept or shared_classes(a.facts, b.facts)
    arrays = [_own_arrays(runner, output.arrays) for runner, output in zip(runners, outputs, strict=True)]
    has_file = a.network is None or b.network is None

    def readings(index: int, classes_come_last: bool) -> list[list[Side]]:
        runner, sets = runners[index], []
        for layouts in recognise(arrays[index], size, runner.facts, runners[1 - index].facts, classes_come_last):
            sets.append([Side(runner, layout, classes[index]) for layout in layouts[: 1 if runner.network else None]])
            if runner.network and not has_file:
                break
        return sets

    sides = [readings(0, False), readings(1, False)]
    for index in (0, 1):
        if not sides[index]:
            return _plain_pair(runners, [output.arrays for output in outputs], index)
        if runners[index].facts.extras:  # forks put their landmarks before the class scores, or after
            scores = sides[index][0][0].read(outputs[index], images).classes
            if scores is not None and not is_in_unit_range(scores):
                sides = [readings(0, True), readings(1, True)]

    def closest(firsts: Sequence[Side], seconds: Sequence[Side]) -> Pair:
        if len(firsts) == len(seconds) == 1:
            return Pair(firsts[0], seconds[0])
        ones, others = ([side.read(o, images) for side in s] for s, o in zip((firsts, seconds), outputs, strict=True))
        gaps = {
            (i, j): distance(one, other) * _CLEARLY_CLOSER ** (bool(i) + bool(j))
            for i, one in enumerate(ones)
            for j, other in enumerate(others)
        }
        i, j = min(gaps, key=lambda choice: gaps[choice])
        return Pair(firsts[i], seconds[j])

    def counterpart(options: Sequence[Side], sets: Sequence[Sequence[Side]]) -> Sequence[Side]:
        """Raw outputs meet raw ones where there are some, since only a fork's own code decodes its extra columns."""
        is_decoded = options[0].layout.values == "decoded"
        return next((other for other in sets if (other[0].layout.values == "decoded") == is_decoded), sets[0])

    if len(sides[0]) > len(sides[1]) and a.network is None or a.network is None and b.network is not None:
        pairs = [closest(options, counterpart(options, sides[1])) for options in sides[0]]
    else:
        pairs = [closest(counterpart(options, sides[0]), options) for options in sides[1][: 1 if b.network else None]]
    unread = []
    for index, used in enumerate(([pair.a for pair in pairs], [pair.b for pair in pairs])):
        if refused := next((side.layout for side in used if not side.layout.is_accepted), None):
            raise InputError(
                f"{runners[index].info.path} gives its {refused.description}, where YOLOv5 gives a centre and a size "
                "in pixels. We do not compare that layout: export it without that step."
            )
        if runners[index].network is None:
            unread += [name for name in arrays[index] if not any(name in side.layout.names for side in used)]
    return replace(pairs[0], further=pairs[1:], unread=unread)
