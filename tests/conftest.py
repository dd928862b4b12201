import os
import tempfile

# Before ultralytics is imported, which would otherwise look up names and write to the home folder.
_SETTINGS = tempfile.TemporaryDirectory()
os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLO_CONFIG_DIR=_SETTINGS.name)
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"

import gc  # noqa: E402
import itertools  # noqa: E402
import random  # noqa: E402
import shutil  # noqa: E402
import sys  # noqa: E402
from contextlib import suppress  # noqa: E402

import pytest  # noqa: E402
from click.testing import CliRunner  # noqa: E402

import yolosurgery  # noqa: E402
from tests import built, environments, material, stock, tiny  # noqa: E402
from tests.stock.substitute import Substitute  # noqa: E402
from yolosurgery.cli import main  # noqa: E402
from yolosurgery.cli.runtime import keep_freed_memory  # noqa: E402
from yolosurgery.safety import dependencies  # noqa: E402

# As the command line does: collecting among torch's many lasting objects is a good part of a short test.
keep_freed_memory()
gc.freeze()
gc.set_threshold(100_000)


IN_CI = os.environ.get("CI") == "true"
_NO_SHARED = "needs the real checkpoints in ../shared (docs/development.md)"


# A test that uses one of these, directly or through another fixture, is marked `slow`.
HEAVY_FIXTURES = {"shared", "sample", "release", "chromium", "old_opencv", "photos", "device"}


@pytest.hookimpl(tryfirst=True)  # before `-m` selects by the marks
def pytest_collection_modifyitems(items):
    for item in items:
        if HEAVY_FIXTURES.intersection(item.fixturenames):
            item.add_marker(pytest.mark.slow)


def missing(what):
    (pytest.fail if IN_CI else pytest.skip)(what)


@pytest.fixture(scope="session")
def shared():
    """Gives the path of a shared checkpoint, by name."""
    if not material.IS_THERE:
        missing(_NO_SHARED)
    return material.checkpoint_path


@pytest.fixture(scope="session")
def sample():
    """As `shared`, for a test that needs only a checkpoint of that form. Without ../shared, we build one."""
    if not material.IS_THERE and IN_CI:
        missing(_NO_SHARED)
    return lambda name: (
        material.checkpoint_path(name) if material.IS_THERE or name in built.MODELS else missing(_NO_SHARED)
    )


@pytest.fixture(scope="session")
def release():
    """Checks that a YOLOv5 release is installed, and gives its name. The default is the newest."""

    def require(name=None):
        name = name or stock.newest()
        if stock.root_of(name) is None:
            (missing if name in stock.IN_CI else pytest.skip)(f"needs YOLOv5 {name} (docs/development.md)")
        return name

    return require


@pytest.fixture(scope="session")
def yolov5(release):
    """Gives the stock.Session for a release."""
    running = {}

    def get(name=None):
        if not IN_CI and stock.root_of(stock.newest()) is None:
            return Substitute(name or stock.newest())
        name = release(name)
        if name not in running:
            running[name] = stock.Session(name)
        return running[name]

    yield get
    for process in running.values():
        process.close()


@pytest.fixture(scope="session")
def chromium():
    return shutil.which("chromium") or missing("needs Chromium on the PATH")


@pytest.fixture(scope="session")
def onnxruntime_web():
    """The folder that holds its scripts and WebAssembly files."""
    name = environments.WEB
    if not environments.installed(name):
        missing(f"needs {name}: python -m tests.environments {name}")
    return environments.ROOT / name / "node_modules" / name / "dist"


@pytest.fixture(scope="session")
def coremltools():
    if sys.platform == "win32":
        pytest.skip("coremltools cannot write a model on Windows")
    return dependencies.import_coremltools()


@pytest.fixture(scope="session")
def old_opencv():
    version = environments.OPENCV[0]
    if not environments.installed(f"opencv-{version}"):
        missing(f"needs OpenCV {version}: python -m tests.environments opencv-{version}")
    return version


@pytest.fixture(scope="session")
def crop_photos(shared, tmp_path_factory):
    """Twelve of the crops, as a calibration set at 320 px, beside the raw heads of the model that finds them."""
    folder = tmp_path_factory.mktemp("crops")
    images = sorted((material.SHARED / "crops" / "valid" / "images").iterdir())[::30]
    options = {"imgsz": 320, "raw_heads": True, "images": images, "calibration": folder / "images"}
    yolosurgery.export(shared("crops_n"), folder / "raw.onnx", **options)
    return folder / "images"


@pytest.fixture
def convert(tmp_path):
    """Convert a file to a new temporary one, and return the result's path and the report."""
    numbers = itertools.count()

    def convert_file(source, **options):
        path = tmp_path / f"converted{next(numbers)}{source.suffix}"
        return path, yolosurgery.convert(source, path, **options)

    return convert_file


@pytest.fixture
def converted(convert):
    """Convert a file, and return only the result's path."""

    return lambda source, **options: convert(source, **options)[0]


@pytest.fixture
def saved(tmp_path):
    """Saves a model or a checkpoint, and gives its path."""
    numbers = itertools.count()

    def save(content, **entries):
        path = tmp_path / f"saved{next(numbers)}.pt"
        is_model = not isinstance(content, yolosurgery.Checkpoint)
        yolosurgery.save({"epoch": -1, "model": content, "optimizer": None, **entries} if is_model else content, path)
        return path

    return save


@pytest.fixture
def small(saved):
    """A small seeded Focus checkpoint of our own making."""
    return saved(tiny.model().half())


@pytest.fixture
def midrun(shared, saved):
    """A checkpoint from the middle of a run. Its PosixPath would stop YOLOv5 on Windows, so there it is saved anew."""
    path = shared(material.MIDRUN)
    return saved(yolosurgery.load(path)) if sys.platform == "win32" else path


@pytest.fixture
def symlink():
    """As `os.symlink`. It skips the test where that takes a privilege, as on Windows, or does nothing, as in Wine."""

    def link(target, path):
        with suppress(OSError):
            os.symlink(target, path, os.path.isdir(target))
        if not os.path.islink(path):
            missing("needs symbolic links")

    return link


@pytest.fixture
def cli():
    def run(*arguments):
        return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)

    return run


@pytest.fixture(scope="session")
def few_images(sample, tmp_path_factory):
    """The data yaml of a writable copy of coco128's first eight images."""
    folder = tmp_path_factory.mktemp("data")
    for kind, suffix in (("images", ".jpg"), ("labels", ".txt")):
        (folder / kind / "train2017").mkdir(parents=True)
        for image in sorted((material.COCO128 / "images" / "train2017").glob("*"))[:8]:
            name = f"{kind}/train2017/{image.stem}{suffix}"
            shutil.copyfile(material.COCO128 / name, folder / name)
    lines = (material.COCO128 / "data.yaml").read_text() if material.IS_THERE else built.labelled_images(folder, 8)
    (folder / "data.yaml").write_text(f"path: {folder}\n{lines}")
    return folder / "data.yaml"


@pytest.fixture(scope="session")
def crops(shared, tmp_path_factory):
    """A data yaml with 32 of the training photos of crops_n, and 48 of its labelled validation images."""
    folder, source = tmp_path_factory.mktemp("crops"), material.SHARED / "crops"
    for split, count in (("train", 32), ("valid", 48)):
        paths = random.Random(0).sample(sorted((source / split / "images").iterdir()), count)
        (folder / f"{split}.txt").write_text("\n".join(map(str, paths)))
    settings = (source / "data.yaml").read_text().replace("/images", ".txt")
    (folder / "data.yaml").write_text(settings)
    return folder / "data.yaml"


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """A folder of 24 small crops of the sample photos. A seeded model finds something in anything."""
    return built.crops_of_the_sample_photos(tmp_path_factory.mktemp("photos"), 24)


@pytest.fixture
def brief():
    """A recovery then draws fewer samples from its photos."""
    with built.briefly():
        yield


@pytest.fixture
def few_steps(photos):
    return {"recover": photos, "imgsz": 64, "steps": 4, "batch": 4, "device": "cpu"}


@pytest.fixture
def quick(few_steps, brief):
    """Options for a recovery that takes a second or two."""
    return few_steps
