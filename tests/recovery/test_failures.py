"""A recovery falls back from a device that does not work, and no later failure loses its training."""

import errno
import tempfile

import pytest
import torch

import yolosurgery
from tests import tiny
from tests.platforms.imitated import imitating
from yolosurgery import OutputError, RequestError
from yolosurgery.pipeline import convert as convert_pipeline
from yolosurgery.recovery import device_trial, precision, trainer
from yolosurgery.recovery.fused_model import FusedModel

pytestmark = pytest.mark.filterwarnings("ignore:.*CUDA is not available")
CPU_IS_FULL = "DefaultCPUAllocator: can't allocate memory: you tried to allocate 80000000000 bytes"


def raising(error):
    def fail(*arguments, **options):
        raise error

    return fail


@pytest.mark.parametrize("spoil", [lambda x: x * torch.nan, lambda x: x * 0], ids=["NaN", "zeros"])
def test_broken_fp16_falls_back_to_fp32(small, convert, quick, monkeypatch, spoil):
    def outputs(model, *arguments, right=FusedModel.layer_outputs):
        *layers, maps = right(model, *arguments)
        return [*layers, [spoil(level) for level in maps] if torch.is_autocast_enabled("cpu") else maps]

    monkeypatch.setattr(precision, "native_half_dtype", lambda device: torch.float16)
    monkeypatch.setattr(FusedModel, "layer_outputs", outputs)
    _, report = convert(small, act="relu", **quick)
    recovery = report.recovery
    assert recovery.arithmetic == "float32"
    assert recovery.after.score > recovery.before.score
    assert any("in float16 gave other outputs" in note for note in report.notes)


@pytest.mark.parametrize("reason", ["no kernel image is available", "CUDA out of memory"])
def test_a_gpu_that_cannot_run(small, convert, quick, monkeypatch, reason):
    def step(network, arithmetic, images, right=device_trial._run_trial_step):
        if arithmetic.device != "cpu":
            raise RuntimeError(reason)
        return right(network, arithmetic, images)

    monkeypatch.setattr(device_trial, "_run_trial_step", step)
    monkeypatch.setattr(device_trial, "_default_device", lambda network: "cuda")
    with imitating("cuda"):
        _, report = convert(small, act="relu", **{**quick, "device": None})
        assert report.recovery.device == "cpu"
        assert any("So the recovery runs on cpu" in note for note in report.notes)
        with pytest.raises(RequestError, match="A trial step on cuda.*--device cpu|device=.cpu"):
            convert(small, act="relu", **{**quick, "device": "cuda"})


def test_float64_class_weights_stay_off_mps(saved, convert, quick):
    model = tiny.model()
    model.class_weights = torch.ones(3, dtype=torch.float64)
    path = saved(model)
    with imitating("mps"):
        new, report = convert(path, act="relu", **{**quick, "device": "mps"})
    assert report.recovery.device == "mps"
    assert yolosurgery.load(new).model.class_weights.dtype == torch.float64


@pytest.mark.parametrize("reason", [CPU_IS_FULL, "MPS backend out of memory (MPS allocated: 9 GB)"])
def test_out_of_memory_is_a_plain_error(small, cli, photos, monkeypatch, tmp_path, reason, brief):
    monkeypatch.setattr(trainer, "refit", raising(RuntimeError(reason)))
    result = cli("convert", small, tmp_path / "new.pt", "--act", "relu", "--recover", photos, "--imgsz", 64)
    assert result.exit_code == 2
    assert "ran out of memory" in result.stderr
    assert "Traceback" not in result.stderr


def test_out_of_memory_in_the_rescaling_keeps_the_training(small, convert, quick, monkeypatch):
    monkeypatch.setattr(
        trainer, "rescale_high_curvature_filters", raising(torch.OutOfMemoryError("CUDA out of memory"))
    )
    _, report = convert(small, act="relu", **quick)
    recovery = report.recovery
    assert recovery.after.score > recovery.before.score
    assert "could not be rescaled" in " ".join(report.notes)


@pytest.mark.parametrize(
    "error", [OSError(errno.ENOSPC, "No space left on device"), RuntimeError(CPU_IS_FULL)], ids=["disk", "memory"]
)
def test_a_failure_after_the_training_saves_it_elsewhere(small, converted, quick, monkeypatch, tmp_path, error):
    expected = converted(small, act="relu", **quick)
    monkeypatch.setattr(convert_pipeline, "write_and_reread", raising(error))
    with pytest.raises(yolosurgery.YolosurgeryError, match="The trained weights were saved"):
        yolosurgery.convert(small, tmp_path / "new.pt", act="relu", **quick)
    (rescued,) = tmp_path.glob("new.recovered-*.pt")
    assert yolosurgery.verify(expected, rescued).passed


def test_a_full_disk_is_found_before_the_training(small, converted, quick, monkeypatch):
    monkeypatch.setattr(trainer, "refit", lambda *arguments: pytest.fail("the work began"))
    monkeypatch.setattr(tempfile, "TemporaryFile", raising(OSError(errno.ENOSPC, "No space left on device")))
    with pytest.raises(OutputError, match="no room for"):
        converted(small, act="relu", **quick)
