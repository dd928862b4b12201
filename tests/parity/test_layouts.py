"""Right files in other people's layouts pass, and no layout hides a fault."""

import subprocess
import sys

import onnx
import pytest
import torch

import yolosurgery
from tests import graphs, material, tiny
from tests import verdict_cases as cases
from tests.graphs import by_anchor, rows_of
from yolosurgery import InputError
from yolosurgery.backends.runner import ModelMetadata
from yolosurgery.model.network import Network

ANCHORS = [[10, 13, 16, 30, 33, 23], [30, 61, 62, 45, 59, 119]]
SEGMENT = {9: [[8, 5], 1, "Segment", ["nc", "anchors", 8, 16]]}


def decoded(maps, metadata):
    return [
        graphs.decoded_level(*level, metadata.masks)
        for level in zip(maps, metadata.strides, metadata.anchors, strict=True)
    ]


def folded(maps, metadata):
    rows = rows_of(decoded(maps, metadata))
    return [rows[..., 4:5] * rows[..., 5:], rows[..., :4]]


# With three classes, the boxes and the scores are equally wide; at 64 px, a map is 8 × 8 × 8 for each anchor.
LAYOUTS = {
    "raw heads after a Sigmoid": lambda maps, metadata: [level.sigmoid() for level in maps],
    "rows of sigmoids with no grid": lambda maps, metadata: [rows_of(map(by_anchor, maps)).sigmoid()],
    "rows of logits with no grid": lambda maps, metadata: [rows_of(map(by_anchor, maps))],
    "raw heads, their convolutions apart": cases.apart,
    "raw heads, their convolutions apart, strides 16, 8": lambda maps, metadata: cases.apart(maps, metadata)[::-1],
    "raw heads, their convolutions apart, scores after a Sigmoid": lambda maps, metadata: [
        part.sigmoid() if number % 2 else part for number, part in enumerate(cases.apart(maps, metadata))
    ],
    "raw heads, channels last": lambda maps, metadata: [level.permute(0, 2, 3, 1) for level in maps],
    "raw heads": lambda maps, metadata: list(map(by_anchor, maps)),
    "raw heads, each as anchors × cells × columns": cases.anchor_rows,
    "decoded heads": decoded,
    "decoded rows, transposed": lambda maps, metadata: [rows_of(decoded(maps, metadata)).transpose(1, 2)],
    "decoded rows, strides 16, 8": lambda maps, metadata: [rows_of(decoded(maps, metadata)[::-1])],
    "decoded rows, anchors side by side": lambda maps, metadata: [
        rows_of(level.permute(0, 2, 3, 1, 4) for level in decoded(maps, metadata))
    ],
    "decoded rows, one output for each level": lambda maps, metadata: [
        n.flatten(1, 3) for n in decoded(maps, metadata)
    ],
    "decoded rows, columns apart, no objectness column": folded,
}


@pytest.fixture
def verify_with(saved, tmp_path):
    """Verifies a small model against its raw heads with an ending, after `plant` has changed a copy of it."""

    def verify(ending, rows=None, plant=None, metadata=(), change=lambda graph: graph):
        model = tiny.model(replace=rows, anchors=ANCHORS)
        original, metadata, path = saved(model), ModelMetadata.of(Network(model)), tmp_path / "b.onnx"
        if plant:
            plant(model)
        graph = graphs.exported(model, path, raw=True)
        graph = graphs.with_ending(graph, lambda outputs: [*ending(outputs[:2], metadata), *outputs[2:]])
        onnx.save(change(graphs.with_metadata(graph, metadata)), path)
        return yolosurgery.verify(original, path)

    return verify


def one_anchor_moved(model):
    model.model[-1].m[1].bias.data[0] += 0.1


def test_logits_of_objectness_that_lie_between_0_and_1_are_still_logits(saved, tmp_path):
    model = tiny.model()
    for conv in model.model[-1].m:
        conv.weight.data[4::8] *= 0.01
        conv.bias.data[4::8] = 0.5
    report = yolosurgery.export(saved(model), tmp_path / "raw.onnx", imgsz=64, raw_heads=True)
    assert report.verification.b.layout == "raw heads"


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_is_named_and_hides_no_fault(verify_with, layout):
    report = verify_with(LAYOUTS[layout])
    assert report.passed and report.b.layout == layout, report.failures
    assert "boxes differ" in verify_with(LAYOUTS[layout], plant=one_anchor_moved).failures[0]


@pytest.mark.parametrize("ending", [cases.apart, cases.sigmoid_heads, cases.decoded_and_raw], ids=lambda f: f.__name__)
def test_segmentation(verify_with, ending):
    def other_coefficient(model):
        model.model[-1].m[0].bias.data[-1] += 0.1

    assert verify_with(ending, SEGMENT).passed
    assert "mask coefficients differ" in verify_with(ending, SEGMENT, other_coefficient).failures[0]


@pytest.mark.parametrize(
    ("a", "b", "layout"),
    [
        ("tiny", "tiny_sigmoid_heads", "raw heads after a Sigmoid"),
        ("tiny", "tiny_no_grid", "rows of sigmoids with no grid"),
        ("seg", "seg_seven_outputs", "their convolutions apart, mask prototypes"),
    ],
)
def test_other_exporters_files(shared, cli, a, b, layout):
    result = cli("verify", material.SHARED / "cases" / f"{a}.pt", material.SHARED / "cases" / f"{b}.onnx")
    assert result.exit_code == 0 and layout in result.stdout.splitlines()[1]


@pytest.mark.parametrize("dtype", [torch.float32, torch.uint8])
@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 3, 1, 2)])
def test_inputs(verify_with, dtype, axes):
    example = torch.zeros((1, 3, 64, 64) if axes[1] == 1 else (1, 64, 64, 3), dtype=dtype)

    def report(colours):
        def beginning(x):
            return x.float().permute(axes)[:, colours] / (255 if dtype == torch.uint8 else 1)

        return verify_with(cases.raw, change=lambda graph: graphs.with_input(graph, example, beginning))

    assert report([0, 1, 2]).passed and "BGR for RGB" in report([2, 1, 0]).likely_cause


def test_the_metadata_has_the_last_word(verify_with):
    reversed_levels = verify_with(lambda maps, metadata: maps[::-1], metadata=cases.OURS)
    assert "strides as 8, 16, but its outputs have 16, 8" in reversed_levels.failures[0]
    assert not verify_with(lambda maps, metadata: maps[::-1], metadata=("anchors",)).passed
    consistent = {"strides": [16, 8], "anchors": ANCHORS[::-1]}
    assert verify_with(lambda maps, metadata: maps[::-1], change=lambda g: graphs.with_metadata(g, **consistent)).passed
    assert (
        "says logits, but its outputs hold sigmoids" in verify_with(cases.sigmoid_heads, metadata="values").failures[0]
    )


def test_wrong_raw_maps_beside_right_rows(verify_with):
    report = verify_with(lambda maps, metadata: cases.decoded_and_raw(maps, metadata, spoil=lambda level: level * 1.01))
    assert report.failures[0].startswith("In the raw heads, the boxes differ")


def corners(maps, metadata):
    rows = rows_of(decoded(maps, metadata))
    return [torch.cat([rows[..., :2] - rows[..., 2:4] / 2, rows[..., :2] + rows[..., 2:4] / 2, rows[..., 4:]], 2)]


@pytest.mark.parametrize(
    ("ending", "message"),
    [
        (lambda maps, metadata: [rows_of(decoded(maps, metadata))[:, :100, :6]], r"\(1×100×6\) are in no layout"),
        (lambda maps, metadata: [rows_of(decoded(maps, metadata))[0, :, :6]], "no layout"),
        (lambda maps, metadata: [level[:, :15] for level in maps], "no layout that we can read for 3 classes"),
        (lambda maps, metadata: [maps[0].argmax(1)], "no layout"),
        (corners, "boxes as corners"),
        (
            lambda maps, metadata: [cases.columns(1 / 64, part=slice(4))(rows_of(decoded(maps, metadata)))],
            "shares of the",
        ),
    ],
)
def test_a_layout_that_we_cannot_read_is_no_verdict(verify_with, ending, message):
    with pytest.raises(InputError, match=message):
        verify_with(ending)


@pytest.mark.parametrize("case", cases.REDUCED, ids=lambda case: case.name)
def test_reduced_outputs_are_no_verdict(verify_with, case):
    with pytest.raises(InputError, match="not every candidate's scores|post-processing is built in"):
        verify_with(case.ending)


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ("tiny_one_class.pt", "tiny_one_class_best_class_three.onnx"),
        ("tiny.pt", "tiny_anchor_rows.onnx"),
        ("shares_fp32.tflite", "shares_fp16.tflite"),
    ],
)
def test_right_files_of_other_exporters(shared, a, b):
    assert yolosurgery.verify(material.SHARED / "cases" / a, material.SHARED / "cases" / b).passed


def test_nms_of_another_exporter(shared, cli):
    graph = material.SHARED / "cases" / "tiny_nms.onnx"
    result = cli("verify", graph.with_name("tiny.pt"), graph)
    assert result.exit_code == 2 and "NMS built in" in result.stderr
    described = yolosurgery.inspect(graph)
    assert (described.opset, described.ir_version) == (12, 7) and "after NMS" in described.layout


def test_a_missing_level_fails_without_a_word_of_nan(verify_with):
    report = verify_with(lambda maps, metadata: maps[:1])
    assert "differ in shape: 240×4 against 192×4" in report.failures[0] and "NaN" not in str(report.failures)


# Landmarks before the class scores, as face forks have them; or after, and decoded in place, as pose forks do.
FORK = """
import torch
from torch import nn

class Detect(nn.Module):
    def __init__(self, first):
        super().__init__()
        self.nc, self.no, self.nl, self.na, self.first, self.drift = 2, 11, 1, 2, first, 0.0
        self.stride, self.m = torch.tensor([8.0]), nn.Conv2d(8, 22, 1)
        self.register_buffer("anchors", torch.tensor([[[2.0, 3.0], [5.0, 4.0]]]))

    def forward(self, x):
        raw = self.m(x[0]).view(1, 2, 11, 8, 8).permute(0, 1, 3, 4, 2).contiguous()
        marks = slice(self.first, self.first + 4)
        raw = raw + self.drift * torch.eye(11)[self.first]
        if self.training:
            return [raw]
        grid = torch.cartesian_prod(torch.arange(8), torch.arange(8)).flip(1).view(8, 8, 2)
        y, points = raw.sigmoid(), (raw[..., marks] + grid.repeat(1, 1, 2)) * 8
        boxes = [(2 * y[..., :2] - 0.5 + grid) * 8, (2 * y[..., 2:4]) ** 2 * self.anchors.view(2, 1, 1, 2) * 8]
        rows = torch.cat([*boxes, y[..., 4 : marks.start], points, y[..., marks.stop :]], 4).flatten(1, 3)
        return rows, [torch.cat([raw[..., :7], points], 4) if self.first == 7 else raw]

class Model(nn.Module):
    def __init__(self, first):
        super().__init__()
        self.model = nn.Sequential(nn.Conv2d(3, 8, 8, 8), Detect(first))

    def forward(self, x):
        return self.model[1]([self.model[0](x)])
"""
EXPORT = """
import torch, fork
torch.manual_seed(0)
for first in (5, 7):
    model = fork.Model(first).eval()
    torch.save({"model": model}, f"{first}.pt")
    for drift in (0.0, 0.2):
        for form in ("decoded", "raw"):
            model.model[1].drift, model.model[1].training = drift, form == "raw"
            keep, path = torch.onnx.TrainingMode.PRESERVE, f"{first}{form}{drift}.onnx"
            torch.onnx.export(model, torch.zeros(1, 3, 64, 64), path, training=keep, dynamo=False)
"""


@pytest.fixture(scope="module")
def landmark_fork(tmp_path_factory):
    folder = tmp_path_factory.mktemp("landmarks")
    (folder / "fork.py").write_text(FORK)
    subprocess.run([sys.executable, "-B", "-c", EXPORT], cwd=folder, check=True)
    return folder


@pytest.mark.parametrize(("first", "form"), [(5, "decoded"), (7, "raw")])
def test_a_forks_extra_columns(landmark_fork, first, form):
    right, wrong = (
        yolosurgery.verify(
            landmark_fork / f"{first}.pt", landmark_fork / f"{first}{form}{drift}.onnx", repo=landmark_fork
        )
        for drift in (0.0, 0.2)
    )
    assert right.passed and "4 extra columns" in right.b.layout, right.failures
    assert wrong.failures and all("extra columns differ" in failure for failure in wrong.failures)
