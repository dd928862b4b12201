"""`export --nms`: the graph's detections are those of torchvision's NMS on the checkpoint's own rows."""

import base64
import functools
import io
from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch
from PIL import Image
from playwright.sync_api import sync_playwright

import yolosurgery
from tests import endings, environments, material
from yolosurgery import ParityError, RequestError
from yolosurgery.backends.formats import open_graph
from yolosurgery.data.images import InputFormat, load_image
from yolosurgery.data.probes import sample_photos
from yolosurgery.deploy import onnx_nms

pytestmark = pytest.mark.slow
SIZE = (64, 96)


def run(path, images):
    return [array.numpy() for array in open_graph(path).run(images).arrays.values()]


def expected_detections(checkpoint, image, classes, **settings):
    rows = torch.from_numpy(material.our_outputs(checkpoint, image[None])[0])
    return endings.padded_rows(rows[..., : 5 + classes], **settings)[0][0].numpy()


def assert_same_detections(found, expected):
    """Rows whose scores are nearly equal may come in either order."""
    assert (found[:, 4] > 0).sum() == (expected[:, 4] > 0).sum()
    assert (np.diff(found[:, 4]) <= 0).all()
    errors = np.abs(found[:, None, :6] - expected) / [0.05, 0.05, 0.05, 0.05, 1e-4, 0.5]
    assert errors.max(2).min(0).max() < 1


def photos_at(size):
    return torch.cat([load_image(path, InputFormat(size, 3, None, False)).tensor for path in sample_photos()])


@pytest.mark.parametrize(("name", "batch_option"), [("m.onnx", {"dynamic": True}), ("m.xml", {"batch": 3})], ids=str)
def test_a_crowded_image_beside_an_empty_one(shared, tmp_path, name, batch_option):
    checkpoint = shared(material.YOLOV5N)
    settings = {"conf": 0.001, "iou": 0.6, "max_det": 1000}
    report = yolosurgery.export(checkpoint, tmp_path / name, imgsz=192, nms=True, **settings, **batch_option)
    assert report.verdict == "PASS"
    crowd = torch.nn.functional.interpolate(photos_at((192, 192)), 96).repeat(1, 1, 2, 2)
    images = torch.cat([torch.zeros(1, 3, 192, 192), crowd])
    (found,) = run(tmp_path / name, images)
    assert found.shape == (3, 1000, 6)
    assert (found[1, :, 4] > 0).sum() > 100
    for detections, image in zip(found, images, strict=True):
        assert_same_detections(detections, expected_detections(checkpoint, image, 80, **settings))


@pytest.mark.parametrize(
    ("name", "options"),
    [("m.onnx", {"opset": 11}), ("m.onnx", {"for_": "tensorrt"}), ("m.tflite", {"batch": 2})],
    ids=str,
)
def test_max_det_keeps_the_best_with_their_mask_coefficients(segmenter, tmp_path, name, options):
    settings = {"conf": 0.01, "max_det": 7}
    yolosurgery.export(segmenter, tmp_path / name, imgsz=SIZE, nms=True, **settings, **options)
    images = photos_at(SIZE)[: options.get("batch", 1)]
    found = run(tmp_path / name, images)[0][0]
    if name.endswith(".tflite"):
        found[:, :4] *= SIZE[::-1] * 2
    assert found.shape == (7, 6 + 8)
    assert_same_detections(found, expected_detections(segmenter, images[0], 3, **settings))
    rows = material.our_outputs(segmenter, images[:1])[0][0]
    best = (rows[:, 4:5] * rows[:, 5:8]).max(1).argmax()
    np.testing.assert_allclose(found[0, 6:], rows[best, 8:], atol=1e-3)


def test_only_the_objectness_is_computed_in_every_cell(detector, tmp_path):
    yolosurgery.export(detector, tmp_path / "m.onnx", imgsz=SIZE, nms=True)
    graph = onnx.load(tmp_path / "m.onnx").graph
    filters = {tensor.name: tensor.dims[0] for tensor in graph.initializer if len(tensor.dims) == 4}
    in_head = [node for node in graph.node if node.op_type == "Conv" and node.name.startswith("/model.9/")]
    assert [filters[node.input[1]] for node in in_head] == [2, 2], "one filter for each anchor"


def test_an_anchor_free_head(anchor_free, tmp_path):
    assert yolosurgery.export(anchor_free, tmp_path / "m.onnx", imgsz=160, nms=True).outputs == {"output0": [1, 300, 6]}


@pytest.mark.parametrize("precision", ["half", "int8"])
def test_lower_precisions_on_a_trained_model(shared, crop_photos, tmp_path, precision):
    checkpoint = shared("crops_n")
    yolosurgery.export(checkpoint, tmp_path / "m.onnx", nms=True, images=crop_photos, **{precision: True})
    photo = min(crop_photos.glob("*.png"))
    found, expected = (
        yolosurgery.predict(model, photo).images[0].detections[0] for model in (tmp_path / "m.onnx", checkpoint)
    )
    assert found.name == expected.name
    assert found.box == pytest.approx(expected.box, abs=8)


def test_core_ml_gets_the_pipeline_that_vision_takes(coremltools, detector, tmp_path):
    report = yolosurgery.export(detector, tmp_path / "m.mlpackage", imgsz=SIZE, nms=True, conf=0.1, iou=0.6)
    assert report.passed
    spec = coremltools.utils.load_spec(str(tmp_path / "m.mlpackage"))
    assert [each.name for each in spec.description.input] == ["image", "iouThreshold", "confidenceThreshold"]
    assert [each.name for each in spec.description.output] == ["confidence", "coordinates"]
    nms = spec.pipeline.models[-1].nonMaximumSuppression
    assert (nms.confidenceThreshold, nms.iouThreshold, nms.pickTop.perClass) == (0.1, 0.6, True)
    assert nms.stringClassLabels.vector[:3] == ["cat", "dog", "bird"]


def test_a_wrong_nms_fails_even_if_the_images_show_no_detection(shared, tmp_path, monkeypatch):
    checkpoint = shared("crops_n")
    assert not any(image.detections for image in yolosurgery.predict(checkpoint, sample_photos(), conf=0.5).images)

    def without_suppression(nodes, table, columns, classes, settings, suppress=onnx_nms._suppress):
        return suppress(nodes, table, columns, classes, replace(settings, iou=0.99))

    monkeypatch.setattr(onnx_nms, "_suppress", without_suppression)
    with pytest.raises(ParityError, match="gained"):
        yolosurgery.export(checkpoint, tmp_path / "m.onnx", nms=True, conf=0.5, imgsz=160)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("m.param", {"nms": True}, "ncnn .*Leave out nms=True"),
        ("m.onnx", {"nms": True, "raw_heads": True}, "ends the graph before the boxes"),
        ("m.onnx", {"nms": True, "for_": "opencv"}, "OpenCV .*Leave out nms=True"),
        ("m.onnx", {"nms": True, "decoder": True}, "needs no decoder"),
        ("m.onnx", {"conf": 0.3}, "conf=.* nms="),
        ("m.mlpackage", {"nms": True, "max_det": 5}, "Core ML .*Leave out max_det"),
    ],
    ids=str,
)
def test_what_cannot_work_is_refused(detector, tmp_path, name, options, message):
    with pytest.raises(RequestError, match=message):
        yolosurgery.export(detector, tmp_path / name, **options)


def test_a_classifier_is_refused(sample, tmp_path):
    with pytest.raises(RequestError, match="A classifier has no boxes"):
        yolosurgery.export(sample(material.CLASSIFIER), tmp_path / "m.onnx", nms=True)


# All that a page has to do. `getImageData` gives RGBA, so the alpha bytes are dropped.
PAGE_SCRIPT = """async (url) => {
    const picture = await createImageBitmap(await (await fetch(url)).blob());
    const {width, height} = picture;
    const canvas = new OffscreenCanvas(width, height).getContext("2d");
    canvas.drawImage(picture, 0, 0);
    const rgb = canvas.getImageData(0, 0, width, height).data.filter((_, index) => index % 4 < 3);
    const session = await ort.InferenceSession.create("m.onnx");
    const {output0} = await session.run({images: new ort.Tensor("uint8", new Uint8Array(rgb), [1, height, width, 3])});
    return Array.from(output0.data);
}"""


def _serve(folders, route):
    """Answer the page's request from one of these folders, so that no socket is opened."""
    name = route.request.url.rpartition("/")[2]
    paths = [folder / name for folder in folders if (folder / name).is_file()]
    content_type = "text/javascript" if name.endswith(".mjs") else None
    return route.fulfill(path=paths[0], content_type=content_type) if paths else route.abort()


def test_a_browser_needs_no_decoder(shared, chromium, onnxruntime_web, tmp_path):
    checkpoint = shared(material.YOLOV5N)
    yolosurgery.export(checkpoint, tmp_path / "m.onnx", imgsz=320, nms=True, input="uint8,nhwc")
    image = photos_at((320, 320))[0]
    png = io.BytesIO()
    Image.fromarray((image * 255).round().byte().permute(1, 2, 0).numpy()).save(png, "png")
    (tmp_path / "index.html").write_text('<script src="ort.wasm.min.js"></script>')

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=environments.QUIET_CHROMIUM)
        page = browser.new_page(offline=True)
        page.route("**/*", functools.partial(_serve, [tmp_path, onnxruntime_web]))
        page.goto("https://app.test/index.html")
        values = page.evaluate(PAGE_SCRIPT, f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}")
        browser.close()

    found = np.array(values).reshape(300, 6)
    assert {0, 5} <= set(found[found[:, 4] > 0, 5]), "people and a bus"
    assert_same_detections(found, expected_detections(checkpoint, image, 80))
