"""`predict` agrees with stock YOLOv5, and reads each kind of file without guessing."""

import json
import shutil

import numpy as np
import onnx
import pytest
import torch
from PIL import Image

import yolosurgery
from tests import forks, formats, graphs, material, tiny
from yolosurgery import InputError, OutputError, RequestError
from yolosurgery.data.probes import sample_photos

BUS = sample_photos()[0]


def rows(report):
    """Return the first image's best detections."""
    return np.array([[*each.box, each.score, each.label] for each in report.images[0].detections[:5]])


def label_rows(path):
    return (
        np.array(sorted(map(tuple, np.loadtxt(path, ndmin=2))))
        if path.exists() and path.read_text()
        else np.zeros((0, 5))
    )


@pytest.mark.parametrize(
    ("name", "images", "size"),
    [
        (material.YOLOV5N, material.COCO128 / "images" / "train2017", 640),
        ("crops_n", material.SHARED / "crops" / "valid" / "images", 320),
    ],
)
def test_the_labels_are_those_of_detect_py(shared, yolov5, tmp_path, name, images, size):
    (photos := tmp_path / "photos").mkdir()
    for path in sorted(images.iterdir())[::40]:
        shutil.copy(path, photos)
    arguments = ["--weights", shared(name), "--source", photos, "--imgsz", size, "--save-txt", "--nosave"]
    yolov5().run("detect.py", *arguments, "--project", tmp_path, cwd=tmp_path)
    report = yolosurgery.predict(shared(name), photos, out=tmp_path / "ours")
    assert sum(len(image.detections) for image in report.images) >= 8
    for image, path in zip(report.images, sorted((tmp_path / "ours" / "labels").iterdir()), strict=True):
        expected = label_rows(tmp_path / "exp" / "labels" / path.name)
        found = label_rows(path)
        assert found.shape == expected.shape
        # detect.py rounds each corner to a whole pixel, and takes the padding to half a pixel of the input.
        assert all(np.abs(found - row).max(1).min() < 2 / min(image.size) + 1 / size for row in expected)


def test_the_masks_are_those_of_segment_predict_py(shared, yolov5, tmp_path):
    model = shared("v7.0_seg")
    report = yolosurgery.predict(model, BUS, imgsz=128, conf=0.001, out=tmp_path / "ours")
    threshold = np.mean([each.score for each in report.images[0].detections[7:9]])
    arguments = ["--weights", model, "--source", BUS, "--imgsz", 128, "--conf-thres", threshold, "--save-txt"]
    yolov5().run("segment/predict.py", *arguments, "--nosave", "--project", tmp_path, cwd=tmp_path)

    def extents(path):
        polygons = [np.array(line.split()[1:], float).reshape(-1, 2) for line in path.read_text().splitlines()]
        return np.array([[*points.min(0), *points.max(0)] for points in polygons if len(points) > 4])

    expected = extents(tmp_path / "exp" / "labels" / "bus.txt")
    found = extents(tmp_path / "ours" / "labels" / "bus.txt")
    assert len(expected) >= 2
    assert np.abs(expected[:, None] - found).max(2).min(1).max() < 0.001


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("m.onnx", {"input": "bgr,uint8,nhwc", "split_heads": True}),
        ("m.tflite", {}),
        ("m.tflite", {"for_": "litert"}),
        ("m_openvino_model", {}),
        ("m.param", {}),
    ],
    ids=str,
)
def test_each_exported_file_finds_what_its_checkpoint_does(saved, tmp_path, name, options):
    model = saved(tiny.segmenter())
    square = tmp_path / "square.png"
    Image.open(BUS).resize((200, 200)).save(square)
    yolosurgery.export(model, tmp_path / name, imgsz=64, **options)
    found = yolosurgery.predict(tmp_path / name, square)
    expected = yolosurgery.predict(model, square, imgsz=64)
    np.testing.assert_allclose(rows(found), rows(expected), atol=0.02)
    assert found.images[0].detections[0].name == expected.images[0].detections[0].name
    assert found.images[0].detections[0].polygon == expected.images[0].detections[0].polygon


@pytest.fixture
def bare_graph(tmp_path):
    """Gives a graph of the tiny model with no metadata, and with any ending after its raw heads."""

    def write(ending):
        model = graphs.exported(tiny.model(), tmp_path / "m.onnx", (128, 128), raw=True)
        onnx.save(graphs.with_metadata(graphs.with_ending(model, ending), keys=()), tmp_path / "m.onnx")
        return tmp_path / "m.onnx"

    return write


def decoded(maps):
    anchors = torch.tensor(tiny.config()["anchors"]).view(2, 2, 2).float()
    return graphs.rows_of([graphs.decoded_level(*level) for level in zip(maps, (8, 16), anchors, strict=True)])


def as_corners(maps):
    centres, sizes, scores = decoded(maps).split([2, 2, 4], 2)
    return [torch.cat([centres - sizes / 2, centres + sizes / 2, scores], 2)]


def sigmoid_rows(maps):
    return [graphs.rows_of([graphs.by_anchor(level, 2) for level in maps]).sigmoid()]


@pytest.mark.slow
@pytest.mark.parametrize("ending", [list, sigmoid_rows], ids=["raw heads", "rows with no grid"])
def test_anchors_come_from_weights_and_are_never_guessed(bare_graph, saved, ending):
    graph = bare_graph(ending)
    with pytest.raises(InputError, match="anchors cannot be guessed.*Pass weights="):
        yolosurgery.predict(graph, BUS)
    found = yolosurgery.predict(graph, BUS, weights=saved(tiny.model()))
    with pytest.raises(InputError, match="does not compute what .* does"):
        yolosurgery.predict(graph, BUS, weights=saved(tiny.model(seed=1)))
    np.testing.assert_allclose(
        rows(found), rows(yolosurgery.predict(bare_graph(lambda maps: [decoded(maps)]), BUS)), atol=0.05
    )
    assert found.images[0].detections[0].name in ("cat", "dog", "bird")


@pytest.mark.slow
def test_corners_are_not_read_as_centres(bare_graph):
    found = rows(yolosurgery.predict(bare_graph(as_corners), BUS))
    np.testing.assert_allclose(
        found, rows(yolosurgery.predict(bare_graph(lambda maps: [decoded(maps)]), BUS)), atol=0.05
    )


def test_another_tools_raw_heads(shared):
    photo = sorted((material.SHARED / "crops" / "valid" / "images").iterdir())[0]
    expected = yolosurgery.predict(shared("crops_n"), photo, imgsz=(320, 320)).images[0].detections[0]
    raw = material.SHARED / "checkpoints" / "trained" / "crops_n_raw_int8.tflite"
    found = yolosurgery.predict(raw, photo, weights=shared("crops_n")).images[0].detections[0]
    assert found.name == expected.name
    assert found.box == pytest.approx(expected.box, abs=0.03 * max(Image.open(photo).size))


@pytest.mark.slow
def test_a_callable_and_a_fork(small, tmp_path):
    yolosurgery.export(small, tmp_path / "m.onnx", imgsz=64, raw_heads=True)
    device = formats.as_callable(tmp_path / "m.onnx")
    with pytest.raises(RequestError, match="pass weights="):
        yolosurgery.predict(device, BUS)
    expected = rows(yolosurgery.predict(tmp_path / "m.onnx", BUS))
    np.testing.assert_allclose(rows(yolosurgery.predict(device, BUS, weights=small, imgsz=64)), expected, atol=0.02)
    live = forks.model("Pose")
    through_repo = yolosurgery.predict(forks.save(live, tmp_path / "fork.pt"), BUS, imgsz=64, repo=forks.FOLDER)
    np.testing.assert_allclose(rows(through_repo), rows(yolosurgery.predict(live, BUS, imgsz=64)), atol=0.02)


def test_a_classifier_gives_its_best_answers(sample, tmp_path):
    report = yolosurgery.predict(sample(material.CLASSIFIER), BUS, out=tmp_path)
    best, second, *_ = report.images[0].detections
    assert best.box is None
    assert 1 >= best.score > second.score
    assert (tmp_path / "labels" / "bus.txt").read_text().startswith(f"{best.score:.2f} {best.name}\n")


def test_the_command_prints_a_line_for_each_image_and_names_those_it_skips(small, cli, tmp_path):
    (tmp_path / "broken.jpg").write_text("no image")
    (tmp_path / "list.txt").write_text(f"{sample_photos()[1]}\n")
    arguments = ["predict", small, BUS, tmp_path / "list.txt", tmp_path / "*.jpg", "--imgsz", 64]
    printed = cli(*arguments).stdout
    assert "bus.jpg  " in printed
    assert "zidane.jpg  " in printed
    document = json.loads(cli(*arguments, "--json").stdout)
    assert [image["size"] for image in document["images"]] == [[1080, 810], [720, 1280]]
    assert document["skipped_images"][0]["path"].endswith("broken.jpg")


def test_out_keeps_images_of_one_name_apart_and_spoils_nothing(saved, tmp_path):
    model = tiny.model()
    model.names = ["猫", "a\nb", "<c>"]
    for folder in ("a", "b"):
        (tmp_path / folder).mkdir()
        Image.open(BUS).resize((90, 120)).save(tmp_path / folder / "my photo.png")
    arguments = saved(model), tmp_path / "a", tmp_path / "b"
    report = yolosurgery.predict(*arguments, imgsz=64, out=tmp_path / "out")
    assert [image.labels for image in report.images] == [
        str(tmp_path / "out" / "labels" / name) for name in ("my photo.txt", "my photo-2.txt")
    ]
    assert Image.open(report.images[0].drawing).tobytes() != Image.open(tmp_path / "a" / "my photo.png").tobytes()
    with pytest.raises(OutputError, match="already holds my photo.png"):
        yolosurgery.predict(*arguments, imgsz=64, out=tmp_path / "out")
    with pytest.raises(OutputError, match="is one of the images to run on"):
        yolosurgery.predict(*arguments, imgsz=64, out=tmp_path / "a", force=True)


def test_conf_and_iou_decide_what_is_kept(small):
    def scores(**options):
        return [each.score for each in yolosurgery.predict(small, BUS, imgsz=64, **options).images[0].detections]

    threshold = scores()[5]
    assert scores(conf=threshold) == scores()[:5]
    assert len(scores(iou=0.05)) < len(scores()) < len(scores(iou=0.9))
