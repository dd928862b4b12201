import random

import pytest

from tests import material

CROPS = material.SHARED / "crops"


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
