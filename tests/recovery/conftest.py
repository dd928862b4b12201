import random

import pytest
from PIL import Image

from tests import material
from yolosurgery.data.probes import sample_photos

CROPS = material.SHARED / "crops"


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """A folder of 24 small crops of the sample photos. A seeded model finds something in anything."""
    folder, draw = tmp_path_factory.mktemp("photos"), random.Random(0)
    sources = [Image.open(path).reduce(4) for path in sample_photos()]
    for number in range(24):
        left, top = draw.randrange(100), draw.randrange(100)
        sources[number % 2].crop((left, top, left + 96, top + 80)).save(folder / f"{number:02}.jpg")
    return folder


@pytest.fixture
def quick(photos):
    """Options for a recovery that takes a second or two."""
    return {"recover": photos, "imgsz": 64, "steps": 4, "batch": 4, "device": "cpu"}


@pytest.fixture(scope="session")
def crops(shared, tmp_path_factory):
    """A data yaml with 32 of the training photos of crops_n, and 48 of its labelled validation images."""
    folder = tmp_path_factory.mktemp("crops")
    for split, count in (("train", 32), ("valid", 48)):
        paths = random.Random(0).sample(sorted((CROPS / split / "images").iterdir()), count)
        (folder / f"{split}.txt").write_text("\n".join(map(str, paths)))
    settings = (CROPS / "data.yaml").read_text().replace("/images", ".txt")
    (folder / "data.yaml").write_text(settings)
    return folder / "data.yaml"
