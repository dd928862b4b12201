"""Mutations of what `verify` takes as B: graphs in each format, and a folder of saved tensors."""

import io
import random
import shutil
import zipfile

import numpy as np

import yolosurgery
from tests import built, formats, material, tiny
from tests.fuzz import TOKENS, mutate_bytes

# Our own exports, with their metadata and histories, by the name and the options that make each.
_OURS = {
    "our nms": ("m.onnx", {"nms": True}),
    "our deepstream": ("m.onnx", {"layout": "deepstream"}),
    "our tflite": ("m.tflite", {"nms": True}),
    "our openvino": ("m.xml", {}),
    "our ncnn": ("m.param", {}),
    "our coreml": ("m.mlpackage", {"nms": True}),
}
KINDS = ("tensors", "onnx", "openvino", "ncnn", "tflite", *_OURS)
_NUMBERS = [b"0", b"-1", b"7", b"99999999", b"=", b'"', b" ", b"\n", b"<", b"/>"]
_ARRAYS = [
    np.zeros(0),
    np.array(1.0),
    np.array(["x"]),
    np.array([None]),
    np.zeros((1, 3), bool),
    np.zeros((1, 2, 2), complex),
]


def write_seeds(folder, kinds=KINDS):
    yolosurgery.save(tiny.model(), folder / "model.pt")
    for kind in ("photos", *kinds):
        (folder / kind).mkdir()
    options = {
        "imgsz": 64,
        "images": built.crops_of_the_sample_photos(folder / "photos", 2),
        "calibration": folder / "set",
    }
    yolosurgery.export(folder / "model.pt", folder / "m.onnx", for_="ncnn", **options)
    formats.as_tensors(folder / "m.onnx", folder / "set", folder / "tensors")
    makers = {"onnx": lambda graph: graph, "openvino": formats.in_openvino, "ncnn": formats.in_ncnn}
    for kind in set(kinds) & makers.keys():
        graph = makers[kind](folder / "m.onnx")
        for path in {graph, graph if kind == "onnx" else graph.with_suffix(".bin")}:
            shutil.copy(path, folder / kind)
    for kind in set(kinds) & _OURS.keys():
        name, ours = _OURS[kind]
        yolosurgery.export(folder / "model.pt", folder / kind / name, imgsz=64, **ours)
    if "tflite" in kinds:
        shutil.copyfile(
            material.SHARED / "checkpoints" / "trained" / "crops_n_raw_int8.tflite", folder / "tflite" / "m.tflite"
        )


def _other_arrays(path, rng):
    with np.load(path) as stored:
        arrays = dict(stored)
    name = rng.choice(list(arrays))
    one = arrays.pop(name)
    arrays[rng.choice([name, name, "x"])] = rng.choice(
        [*_ARRAYS, one.T, one[0], one[..., 1:], one * np.nan, one.astype("i1")]
    )
    np.savez(path, **arrays)


def _other_header(path, rng):
    with zipfile.ZipFile(io.BytesIO(path.read_bytes())) as source, zipfile.ZipFile(path, "w") as archive:
        for name in source.namelist():
            content = source.read(name)
            archive.writestr(name, mutate_bytes(content[:128], rng, _NUMBERS) + content[128:])


def _other_bytes(path, rng):
    content = path.read_bytes()
    if path.suffix in (".xml", ".param") or rng.random() < 0.3:
        return path.write_bytes(mutate_bytes(content, rng, _NUMBERS + TOKENS[:8]))
    changed = bytearray(content)  # in place, and near an end, where a format keeps its structure
    for _ in range(rng.choice([1, 3])):
        changed[rng.choice([1, -1]) * rng.randrange(min(len(content), 20_000))] = rng.randrange(256)
    return path.write_bytes(changed)


def run(folder, seed, kinds=KINDS):
    """Gives the kind, and "ok" or the name of our error. Any other exception is a bug, and is raised."""
    rng = random.Random(seed)
    kind = kinds[seed % len(kinds)]
    case = folder / "case"
    shutil.rmtree(case, ignore_errors=True)
    paths = sorted(path for path in shutil.copytree(folder / kind, case).rglob("*") if path.is_file())
    target = case if kind == "tensors" else paths[-1]
    if kind in _OURS:
        target = case / _OURS[kind][0]
    spoil = rng.choice([_other_arrays, _other_header, _other_bytes]) if kind == "tensors" else _other_bytes
    spoil(rng.choice(paths if kind in _OURS else [*paths, paths[-1], paths[-1]]), rng)
    try:
        if kind == "tflite" or (kind != "tensors" and rng.random() < 0.3):
            report = yolosurgery.inspect(target)
        elif kind in _OURS and rng.random() < 0.4:
            report = yolosurgery.predict(target, folder / "set")
        else:
            report = yolosurgery.verify(folder / "model.pt", target, images=folder / "set", imgsz=64)
    except yolosurgery.YolosurgeryError as error:
        return f"{kind}: {type(error).__name__}"
    assert "\x1b" not in str(report)
    assert report.to_json()
    return f"{kind}: ok"
