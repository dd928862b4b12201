"""Correct files in other exporters' output layouts pass, and no layout hides a fault."""

import functools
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

pytestmark = pytest.mark.slow

ANCHORS = [[10, 13, 16, 30, 33, 23], [30, 61, 62, 45, 59, 119]]
HEADS = {"detect": None, "segment": {9: [[8, 5], 1, "Segment", ["nc", "anchors", 8, 16]]}}
CASE_FILES = material.SHARED / "cases"


# Each postprocessing function turns the raw maps of the two levels into a graph's outputs.


def decoded_heads(maps, metadata):
    levels = zip(maps, metadata.strides, metadata.anchors, strict=True)
    return [graphs.decoded_level(raw, stride, anchors, metadata.masks) for raw, stride, anchors in levels]


def decoded_table(maps, metadata):
    return rows_of(decoded_heads(maps, metadata))


def confidences_then_boxes(maps, metadata):
    rows = decoded_table(maps, metadata)
    return [rows[..., 4:5] * rows[..., 5:], rows[..., :4]]


def split_heads_with_sigmoid_scores(maps, metadata):
    parts = cases.apart(maps, metadata)  # the boxes and the scores of each level in turn
    return [part.sigmoid() if index % 2 else part for index, part in enumerate(parts)]


def cell_major_rows(maps, metadata):
    return [rows_of(level.permute(0, 2, 3, 1, 4) for level in decoded_heads(maps, metadata))]


def rows_for_each_level(maps, metadata):
    return [level.flatten(1, 3) for level in decoded_heads(maps, metadata)]


def reversed_levels(maps, metadata):
    return maps[::-1]


def normalised_boxes(maps, metadata):
    normalise = cases.columns(1 / 64, part=slice(4))
    return [normalise(decoded_table(maps, metadata))]


# The shapes are as ambiguous as they can be. With three classes, the boxes and the scores are equally wide. At 64 px,
# a map is 8 × 8 × 8 for each anchor.
LAYOUTS = {
    "raw heads after a Sigmoid": lambda maps, metadata: [level.sigmoid() for level in maps],
    "rows of sigmoids with no grid": lambda maps, metadata: [rows_of(map(by_anchor, maps)).sigmoid()],
    "rows of logits with no grid": lambda maps, metadata: [rows_of(map(by_anchor, maps))],
    "raw heads, their convolutions apart": cases.apart,
    "raw heads, their convolutions apart, strides 16, 8": lambda maps, metadata: cases.apart(maps, metadata)[::-1],
    "raw heads, their convolutions apart, scores after a Sigmoid": split_heads_with_sigmoid_scores,
    "raw heads, channels last": lambda maps, metadata: [level.permute(0, 2, 3, 1) for level in maps],
    "raw heads": lambda maps, metadata: list(map(by_anchor, maps)),
    "raw heads, each as anchors × cells × columns": cases.anchor_rows,
    "decoded heads": decoded_heads,
    "decoded rows, transposed": lambda maps, metadata: [decoded_table(maps, metadata).transpose(1, 2)],
    "decoded rows, strides 16, 8": lambda maps, metadata: [rows_of(decoded_heads(maps, metadata)[::-1])],
    "decoded rows, ordered by grid cell": cell_major_rows,
    "decoded rows, one output for each level": rows_for_each_level,
    "decoded rows, columns apart, no objectness column": confidences_then_boxes,
}


def shift_one_anchor(model):
    model.model[-1].m[1].bias.data[0] += 0.1


def shift_one_mask_coefficient(model):
    model.model[-1].m[0].bias.data[-1] += 0.1


@pytest.fixture(scope="module")
def raw_export(tmp_path_factory):
    """Give a small model's checkpoint, its metadata and its graph with raw heads. Each combination is exported once.

    `fault` changes the model after the checkpoint has been saved, and so affects the graph alone.
    """

    @functools.cache
    def export(task, fault):
        folder = tmp_path_factory.mktemp("raw_export")
        model = tiny.model(replace=HEADS[task], anchors=ANCHORS)
        checkpoint = folder / "a.pt"
        yolosurgery.save({"epoch": -1, "model": model, "optimizer": None}, checkpoint)
        metadata = ModelMetadata.from_network(Network(model))
        if fault:
            fault(model)
        return checkpoint, metadata, graphs.exported(model, folder / "raw.onnx", raw=True)

    return export


@pytest.fixture
def verify_with(raw_export, tmp_path):
    """Verify a small model against its raw heads followed by `postprocess`, and give the report.

    The graph keeps only `metadata_keys` of its metadata, and is passed through `edit_graph` last.
    """

    def verify(postprocess, task="detect", fault=None, metadata_keys=(), edit_graph=lambda graph: graph):
        checkpoint, metadata, raw_graph = raw_export(task, fault)
        graph = graphs.with_ending(raw_graph, lambda outputs: [*postprocess(outputs[:2], metadata), *outputs[2:]])
        graph = graphs.with_metadata(graph, metadata_keys)
        path = tmp_path / "b.onnx"
        onnx.save(edit_graph(graph), path)
        return yolosurgery.verify(checkpoint, path)

    return verify


def test_objectness_logits_that_lie_between_0_and_1_are_still_logits(saved, tmp_path):
    model = tiny.model()
    for conv in model.model[-1].m:
        conv.weight.data[4::8] *= 0.01
        conv.bias.data[4::8] = 0.5
    report = yolosurgery.export(saved(model), tmp_path / "raw.onnx", imgsz=64, raw_heads=True)
    assert report.verification.b.layout == "raw heads"


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_is_named_and_hides_no_fault(verify_with, layout):
    correct = verify_with(LAYOUTS[layout])
    assert correct.passed, correct.failures
    assert correct.b.layout == layout

    faulty = verify_with(LAYOUTS[layout], fault=shift_one_anchor)
    assert "boxes differ" in faulty.failures[0]


@pytest.mark.parametrize(
    "postprocess", [cases.apart, cases.sigmoid_heads, cases.decoded_and_raw], ids=lambda function: function.__name__
)
def test_segmentation(verify_with, postprocess):
    assert verify_with(postprocess, "segment").passed

    faulty = verify_with(postprocess, "segment", fault=shift_one_mask_coefficient)
    assert "mask coefficients differ" in faulty.failures[0]


@pytest.mark.parametrize(
    ("checkpoint", "graph", "layout"),
    [
        ("tiny.pt", "tiny_sigmoid_heads.onnx", "raw heads after a Sigmoid"),
        ("tiny.pt", "tiny_no_grid.onnx", "rows of sigmoids with no grid"),
        ("seg.pt", "seg_seven_outputs.onnx", "their convolutions apart, mask prototypes"),
    ],
)
def test_the_layouts_of_other_exporters_are_named(shared, cli, checkpoint, graph, layout):
    result = cli("verify", CASE_FILES / checkpoint, CASE_FILES / graph)
    assert result.exit_code == 0
    assert layout in next(line for line in result.stdout.splitlines() if line.startswith("B  "))


@pytest.mark.parametrize("dtype", [torch.float32, torch.uint8])
@pytest.mark.parametrize("is_channels_last", [False, True], ids=["NCHW", "NHWC"])
def test_each_input_format_passes_and_hides_no_swap_of_colours(verify_with, dtype, is_channels_last):
    example = torch.zeros((1, 64, 64, 3) if is_channels_last else (1, 3, 64, 64), dtype=dtype)
    axes = (0, 3, 1, 2) if is_channels_last else (0, 1, 2, 3)
    scale = 255 if dtype == torch.uint8 else 1

    def verify_with_colours(order):
        def preprocess(x):
            return x.float().permute(axes)[:, order] / scale

        return verify_with(cases.raw, edit_graph=lambda graph: graphs.with_input(graph, example, preprocess))

    assert verify_with_colours([0, 1, 2]).passed
    assert "BGR for RGB" in verify_with_colours([2, 1, 0]).likely_cause


def test_levels_in_another_order_than_the_recorded_strides_fail(verify_with):
    report = verify_with(reversed_levels, metadata_keys=cases.OURS)
    assert "strides as 8, 16, but its outputs have 16, 8" in report.failures[0]


def test_levels_in_another_order_than_the_recorded_anchors_fail(verify_with):
    assert not verify_with(reversed_levels, metadata_keys=("anchors",)).passed


def test_reversed_levels_pass_if_the_metadata_is_reversed_too(verify_with):
    def record_reversed_levels(graph):
        return graphs.with_metadata(graph, strides=[16, 8], anchors=ANCHORS[::-1])

    assert verify_with(reversed_levels, edit_graph=record_reversed_levels).passed


def test_sigmoids_fail_if_the_metadata_says_logits(verify_with):
    report = verify_with(cases.sigmoid_heads, metadata_keys=("values",))
    assert "says logits, but its outputs hold sigmoids" in report.failures[0]


def test_wrong_raw_maps_beside_correct_rows(verify_with):
    report = verify_with(lambda maps, metadata: cases.decoded_and_raw(maps, metadata, spoil=lambda level: level * 1.01))
    assert report.failures[0].startswith("In the raw heads, the boxes differ")


@pytest.mark.parametrize(
    ("postprocess", "message"),
    [
        (lambda maps, metadata: [decoded_table(maps, metadata)[:, :100, :6]], r"\(1×100×6\) are in no layout"),
        (lambda maps, metadata: [decoded_table(maps, metadata)[0, :, :6]], "no layout"),
        (lambda maps, metadata: [level[:, :15] for level in maps], "no layout that we can read for 3 classes"),
        (lambda maps, metadata: [maps[0].argmax(1)], "no layout"),
        (normalised_boxes, "boxes in normalised coordinates"),
    ],
)
def test_a_layout_that_we_cannot_read_gets_no_verdict(verify_with, postprocess, message):
    with pytest.raises(InputError, match=message):
        verify_with(postprocess)


@pytest.mark.parametrize("case", cases.REDUCED, ids=lambda case: case.name)
def test_reduced_outputs_get_no_verdict(verify_with, case):
    with pytest.raises(InputError, match="If it has post-processing built in, export it without"):
        verify_with(case.ending)


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ("tiny_one_class.pt", "tiny_one_class_best_class_three.onnx"),
        ("tiny.pt", "tiny_anchor_rows.onnx"),
        ("shares_fp32.tflite", "shares_fp16.tflite"),
    ],
)
def test_correct_files_of_other_exporters_pass(shared, a, b):
    assert yolosurgery.verify(CASE_FILES / a, CASE_FILES / b).passed


def test_nms_of_another_exporter(shared, cli):
    graph = CASE_FILES / "tiny_nms.onnx"
    result = cli("verify", CASE_FILES / "tiny.pt", graph)
    assert result.exit_code == 2
    assert "ends in NMS, so there are only its detections to compare" in " ".join(result.stderr.split())

    summary = yolosurgery.inspect(graph)
    assert summary.opset == 12
    assert summary.ir_version == 7
    assert "after NMS" in summary.layout


def test_a_missing_level_fails_without_a_mention_of_nan(verify_with):
    report = verify_with(lambda maps, metadata: maps[:1])
    assert "differ in shape: 240×4 against 192×4" in report.failures[0]
    assert "NaN" not in str(report.failures)


# Landmarks before the class scores, as face forks have them; or after, and decoded in place, as pose forks do.
FORK = """
import torch
from torch import nn

class Detect(nn.Module):
    def __init__(self, first):
        super().__init__()
        self.nc, self.no, self.nl, self.na = 2, 11, 1, 2
        self.first = first  # the first of the four landmark columns
        self.drift = 0.0  # a fault in that column
        self.stride = torch.tensor([8.0])
        self.m = nn.Conv2d(8, 22, 1)
        self.register_buffer("anchors", torch.tensor([[[2.0, 3.0], [5.0, 4.0]]]))

    def forward(self, x):
        raw = self.m(x[0]).view(1, 2, 11, 8, 8).permute(0, 1, 3, 4, 2).contiguous()
        marks = slice(self.first, self.first + 4)
        raw = raw + self.drift * torch.eye(11)[self.first]
        if self.training:
            return [raw]
        grid = torch.cartesian_prod(torch.arange(8), torch.arange(8)).flip(1).view(8, 8, 2)
        y = raw.sigmoid()
        points = (raw[..., marks] + grid.repeat(1, 1, 2)) * 8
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
for first, form in ((5, "decoded"), (7, "raw")):
    model = fork.Model(first).eval()
    torch.save({"model": model}, f"{first}.pt")
    head = model.model[1]
    head.training = form == "raw"
    for drift in (0.0, 0.2):
        head.drift = drift
        path = f"{first}{form}{drift}.onnx"
        keep_mode = torch.onnx.TrainingMode.PRESERVE
        torch.onnx.export(model, torch.zeros(1, 3, 64, 64), path, training=keep_mode, dynamo=False)
"""


@pytest.fixture(scope="module")
def landmark_fork(tmp_path_factory):
    """A repo with the fork's code, its two checkpoints, and a correct and a faulty graph of each."""
    folder = tmp_path_factory.mktemp("landmarks")
    (folder / "fork.py").write_text(FORK)
    subprocess.run([sys.executable, "-B", "-c", EXPORT], cwd=folder, check=True)
    return folder


@pytest.mark.parametrize(("first_landmark", "form"), [(5, "decoded"), (7, "raw")])
def test_a_forks_extra_columns(landmark_fork, first_landmark, form):
    def verify(drift):
        checkpoint = landmark_fork / f"{first_landmark}.pt"
        graph = landmark_fork / f"{first_landmark}{form}{drift}.onnx"
        return yolosurgery.verify(checkpoint, graph, repo=landmark_fork)

    correct = verify(drift=0.0)
    assert correct.passed, correct.failures
    assert "4 extra columns" in correct.b.layout

    faulty = verify(drift=0.2)
    assert faulty.failures
    assert all("extra columns differ" in failure for failure in faulty.failures)
