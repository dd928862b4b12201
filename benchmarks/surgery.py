"""Added classes, a merged model and edited yamls, in stock YOLOv5: `python -m benchmarks.surgery [CASE ...]`.

Prints the figures of docs/benchmarks.md. Needs ../shared and a YOLOv5 install, and about 50 minutes of one core.
"""

import csv
import random
import re
import sys
import tempfile
from pathlib import Path

import yaml

import yolosurgery
from benchmarks.recovery import CROPS, SIZE, TRAIN, data_set, scored, shown
from tests import edits, material, stock
from yolosurgery.data.dataset import label_path

COCO, CROPS_N = material.checkpoint_path(material.YOLOV5N), material.checkpoint_path("crops_n")
COCO_PHOTOS = sorted((material.COCO128 / "images" / "train2017").iterdir())
CROP_PHOTOS = sorted((CROPS / "valid" / "images").iterdir())
CROP_NAMES = yaml.safe_load((CROPS / "data.yaml").read_text())["names"]


def relabelled(folder, train, val, names, crop_names=CROP_NAMES):
    """With each crop's labels numbered as in `names`."""
    data = data_set(folder, train, val, names)
    for label in [path for path in folder.glob("labels/*/*.txt") if path.resolve().is_relative_to(CROPS.resolve())]:
        text = re.sub(r"(?m)^\d+", lambda index: str(names.index(crop_names[int(index[0])])), label.read_text())
        label.unlink()
        label.write_text(text)
    return data


def trained(release, folder, data, epochs, *arguments):
    """The last weights, what train.py says that it transferred, and each epoch's mAP50-95."""
    settings = ["--img", SIZE, "--batch-size", 16, "--workers", 0, "--noplots", "--epochs", epochs, "--data", data]
    log = stock.run_script(release, "train.py", *arguments, *settings, "--project", folder, cwd=data.parent)
    with open(folder / "exp" / "results.csv") as results:
        curve = " ".join(f"{float(row[7]):.3f}" for row in list(csv.reader(results))[1:])
    return folder / "exp" / "weights" / "last.pt", re.search(r"Transferred (\S+)", log)[1], curve


def of_only(name, photos):
    index = str(CROP_NAMES.index(name))
    return [p for p in photos if set(re.findall(r"(?m)^\d+", label_path(p).read_text())) == {index}]


def added(folder):
    def tomatoes(photos):
        return of_only("tomato", photos)

    yolosurgery.convert(COCO, folder / "added.pt", add_classes="tomato")
    names = yolosurgery.inspect(folder / "added.pt").names
    coco = relabelled(folder / "coco", [], COCO_PHOTOS, names)
    print(f"yolov5n: {shown(scored(COCO, data_set(folder / 'plain', [], COCO_PHOTOS, names[:-1]), 640))}")
    print(f"with a class added: {shown(scored(folder / 'added.pt', coco, 640))}")
    photos = [*COCO_PHOTOS, *random.Random(0).sample(tomatoes(sorted(TRAIN.iterdir())), 256)]
    both = relabelled(folder / "both", photos, tomatoes(CROP_PHOTOS), names)
    for name, start in (("--add-classes", folder / "added.pt"), ("train.py alone", COCO)):
        last, transferred, curve = trained(stock.newest(), folder / name, both, 5, "--weights", start)
        print(f"{name}: {transferred} tensors; {curve}; tomato {shown(scored(last, both))}", end="; ")
        print(f"coco128 {shown(scored(last, coco, 640))}")


def one_class(folder):
    """Tomatoes added to a model that train.py has trained on carrots alone."""

    def photos(names, source, count):
        return [p for name in names for p in random.Random(0).sample(of_only(name, source), count)]

    release, every, names = stock.newest(), sorted(TRAIN.iterdir()), ["carrot", "tomato"]
    yolosurgery.convert(CROPS_N, folder / "cut.pt", classes="carrot")
    carrots = relabelled(folder / "one", photos(names[:1], every, 64), photos(names[:1], CROP_PHOTOS, 8), names[:1])
    alone, *_ = trained(release, folder / "alone", carrots, 2, "--weights", folder / "cut.pt")
    yolosurgery.convert(alone, folder / "lowered.pt", add_classes="tomato")
    exact = yolosurgery.load(folder / "lowered.pt").weights.predicting.root
    del exact.had_one_class
    yolosurgery.save(exact, folder / "as trained.pt")
    both = relabelled(folder / "both", photos(names, every, 48), photos(names, CROP_PHOTOS, 32), names)
    for name in ("lowered", "as trained"):
        last, *_ = trained(release, folder / name, both, 15, "--weights", folder / f"{name}.pt", "--noval")
        print(f"the old class's bias {name}: {shown(scored(last, both))}")


def strides(folder):
    """Fine-tuning after --strides 8,16, and whether stock can then predict on an image that is not square."""

    def runs(release, weights, *flags):
        arguments = ["--weights", weights, "--source", COCO_PHOTOS[1], "--img", SIZE, "--nosave", *flags]
        try:
            return bool(stock.run_script(release, "detect.py", *arguments, "--project", folder, cwd=folder))
        except AssertionError as error:
            return str(error).splitlines()[-1]

    yolosurgery.convert(CROPS_N, cut := folder / "cut.pt", strides="8,16")
    data = data_set(folder / "crops", random.Random(0).sample(sorted(TRAIN.iterdir()), 256), CROP_PHOTOS, CROP_NAMES)
    print(f"before training: {shown(scored(cut, data))}")
    for flags in ([], ["--noautoanchor"]):
        last, *_ = trained(stock.newest(), folder / f"run{len(flags)}", data, 3, "--weights", cut, "--noval", *flags)
        is_kept = yolosurgery.inspect(last).anchors == yolosurgery.inspect(cut).anchors
        print(f"{flags}: anchors kept {is_kept}; {shown(scored(last, data))}")
    yolosurgery.convert(last, cured := folder / "cured.pt", strip=True)
    for weights in (last, cured):
        print(f"v7.0's --augment runs {weights.name}: {runs('v7.0', weights, '--augment')}")


def merged(folder):
    def figures(weights, name, crop_names):
        names = yolosurgery.inspect(weights).names
        for photos, size in ((COCO_PHOTOS, 640), (CROP_PHOTOS, SIZE)):
            if ("person" if size == 640 else "soya") in names:
                data = relabelled(folder / f"{name}{size}", [], photos, names, crop_names)
                print(f"{name} at {size} px: {shown(scored(weights, data, size))}")

    figures(COCO, "yolov5n", CROP_NAMES)
    figures(CROPS_N, "crops_n", CROP_NAMES)
    renames = {name: f"crop {name}" for name in ("banana", "carrot", "orange")}
    yolosurgery.convert(CROPS_N, folder / "renamed.pt", rename_class=renames)
    for name, crops in (("joined", CROPS_N), ("apart", folder / "renamed.pt")):
        yolosurgery.merge(COCO, crops, folder / f"{name}.pt", shared_classes="join")
        figures(folder / f"{name}.pt", name, yolosurgery.inspect(crops).names)


def edited(folder, edit, release, *recoveries):
    config = edits.written(edit(yolosurgery.load(CROPS_N).model.yaml), folder / "edited.yaml")
    data = data_set(folder / "crops", random.Random(0).sample(sorted(TRAIN.iterdir()), 640), CROP_PHOTOS, CROP_NAMES)
    starts = {"train.py --cfg": ["--weights", CROPS_N, "--cfg", config]}
    for number, options in enumerate([{"allow_lossy": True}, *recoveries]):
        new = folder / f"new{number}.pt"
        report = yolosurgery.convert(CROPS_N, new, cfg=config, repo=stock.root_of(release), **options)
        counts = report.transfer
        print(f"{list(options)}: exact {report.changes[0].exact}, kept {counts.kept:,}, dropped {counts.dropped:,}")
        print(f"  before training: {shown(scored(new, data, release=release))}")
        starts[str(list(options))] = ["--weights", new]
    for number, (name, arguments) in enumerate(starts.items()):
        last, transferred, curve = trained(release, folder / f"run{number}", data, 3, *arguments)
        print(f"{name}: {transferred} tensors; {curve}; {shown(scored(last, data, release=release))}")


def se(folder):
    release = edits.release_with_se(stock.newest(), folder / "release")
    edited(folder, lambda config: edits.inserted(config, 9, [-1, 1, "SE", [256]]), release)


def p2(folder):
    edited(folder, edits.with_p2, stock.newest(), {"recover": TRAIN, "steps": 200})


if __name__ == "__main__":
    for case in sys.argv[1:] or ["added", "one_class", "strides", "merged", "se", "p2"]:
        with tempfile.TemporaryDirectory() as scratch:
            globals()[case](Path(scratch))
