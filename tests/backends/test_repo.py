"""`--repo`, on a small fork of our own."""

import os
import shlex
import signal
import socket
import sys
import zipfile

import pytest

import yolosurgery
from tests import forks, material, stock, tiny
from tests.environments import shell_words
from yolosurgery import InputError, ParityError, RequestError
from yolosurgery.data.probes import sample_photos

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    return forks.save(forks.model().half(), tmp_path_factory.mktemp("fork") / "fork.pt")


def other_python(folder, *packages):
    """An interpreter that has these folders to import from too."""
    if sys.platform == "win32":
        python = folder / "python.bat"
        python.write_text(f'@set "PYTHONPATH={os.pathsep.join(map(str, packages))}"\n@"{sys.executable}" %*\n')
        return python
    (python := folder / "python").write_text(
        f'#!/bin/sh\nPYTHONPATH={shlex.quote(":".join(map(str, packages)))} exec {shlex.quote(sys.executable)} "$@"\n'
    )
    python.chmod(0o755)
    return python


def test_convert_follows_its_own_refusal(weights, cli, tmp_path):
    fork = forks.altered(tmp_path / "my fork", "")
    new = tmp_path / "new.pt"
    files = sorted(fork.rglob("*"))
    modules = set(sys.modules)
    environment = dict(os.environ)
    refused = cli("convert", weights, new)
    assert refused.exit_code == 2
    assert "Pass --repo" in refused.output
    assert "--strip alone" in refused.output
    assert cli("convert", weights, tmp_path / "stripped.pt", "--strip").exit_code == 0
    result = cli("convert", weights, new, "--repo", fork, "--c3", "full", "--stem", "conv", "--classes", "dog,cat")
    assert result.exit_code == 0
    assert "PASS  The new model computes the same, in your repo's code too." in result.stdout
    material.assert_agree([forks.rows(forks.load(new))], [forks.rows(forks.load(weights))[..., [*range(9), 10, 9]]])
    assert "a fork that prints" not in result.output
    assert "train.py rebuilds" not in result.stdout
    assert sorted(fork.rglob("*")) == files
    assert "models" not in sys.modules.keys() - modules
    assert os.environ == environment


def test_export_then_the_printed_verify_on_an_unzipped_file(weights, cli, tmp_path):
    zipfile.ZipFile(weights).extractall(folder := tmp_path / "best.pt")
    refused = cli("export", folder, tmp_path / "m.onnx")
    assert refused.exit_code == 2
    assert "Pass --repo" in refused.output
    options = {"images": sample_photos(), "calibration": tmp_path / "calibration", "repo": forks.FOLDER}
    report = yolosurgery.export(folder, tmp_path / "m.param", imgsz=64, **options)
    check = shell_words(report.toolchain.next_steps[0].code.splitlines()[-1])
    assert check[-2:] == ["--repo", str(forks.FOLDER)]
    assert cli("verify", check[2], tmp_path / "m.param", *check[4:]).exit_code == 0


def test_a_fork_of_stock_blocks_becomes_a_stock_file(convert, yolov5, tmp_path):
    live = forks.model("Plain", replace=forks.AS_STOCK)
    live.model[3].cv1.act = forks.cls("Swish")()
    old = forks.save(live, tmp_path / "old.pt")
    with pytest.raises(RequestError, match="repo= with its code can show that"):
        convert(old, target="v7.0")
    new, report = convert(old, target="v7.0", repo=forks.FOLDER)
    material.assert_agree(yolov5().predict(new, [tiny.images().numpy()])[0], [forks.rows(live)])
    assert yolosurgery.inspect(new).unknown_blocks == []
    assert "does not describe layers 3, 8" in report.notes[-1]


def test_another_interpreter_lends_its_packages_and_gives_the_verdict(weights, tmp_path):
    (packages := tmp_path / "packages").mkdir()
    (packages / "only_there.py").write_text(
        "import os\nSHIFT = 1 if 'packages' in os.environ.get('PYTHONPATH', '') else 0"
    )
    (packages / "IPython.py").write_text("import only_there\nassert only_there.SHIFT, 'built for another Python'")
    fork = forks.altered(
        tmp_path / "fork", "import IPython, only_there\nSwish.forward = lambda _, x: x + only_there.SHIFT"
    )
    with pytest.raises(ParityError, match="The boxes differ"):
        yolosurgery.export(weights, tmp_path / "m.onnx", imgsz=64, repo=fork, python=other_python(tmp_path, packages))


def test_a_recovery_reports_its_progress_and_ctrl_c_ends_it_early(weights, convert, quick, request):
    def interrupt(done, total, doing):
        if doing.startswith("distilling") and done == 2:
            signal.raise_signal(signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous))
    _, report = convert(weights, act="relu", repo=forks.FOLDER, progress=interrupt, **quick | {"steps": 5000})
    assert 2 <= report.recovery.steps < 5000
    assert "gives other activations in layers 0–5, 8" in report.notes[-1]


@pytest.mark.parametrize("command", ["inspect", "verify"])
def test_nothing_is_downloaded_or_installed(weights, cli, tmp_path, command):
    with socket.create_server(("127.0.0.1", 0)) as server:
        fork = forks.altered(
            tmp_path / "fork",
            f"""
            import contextlib, os, subprocess, urllib.request
            from PIL import ImageFont
            ImageFont.truetype("no such font.ttf")
            with contextlib.suppress(OSError):
                urllib.request.urlopen("http://127.0.0.1:{server.getsockname()[1]}/Arial.ttf", timeout=1)
            os.system("echo > {tmp_path.as_posix()}/installed")
            subprocess.run("echo > {tmp_path.as_posix()}/installed", shell=True)
            """,
        )
        assert cli(command, weights, *[weights, "--imgsz", 64] * (command == "verify"), "--repo", fork).exit_code == 0
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    assert not (tmp_path / "installed").exists()


def test_the_time_limit(weights, converted, tmp_path):
    with pytest.raises(InputError, match="took over 0.5 s.*timeout="):
        converted(weights, repo=forks.altered(tmp_path / "fork", "import time; time.sleep(600)"), timeout=0.5)


def test_a_repo_that_cannot_load_the_file(weights, converted, tmp_path):
    with pytest.raises(InputError, match="cannot load .*No module named 'models"):
        converted(weights, repo=tmp_path)
    with pytest.raises(RequestError, match="is not a folder"):
        converted(weights, repo=tmp_path / "absent")
    with pytest.raises(RequestError, match="already runs its own code"):
        yolosurgery.inspect(forks.model(), repo=tmp_path)


def test_a_real_release_with_a_file_made_for_it(shared, convert, release):
    new, report = convert(shared(material.YOLOV5N), target="v5.0", repo=stock.root_of(release("v5.0")))
    assert report.repo_parity.whole_model
    assert "SPP" in tiny.classes(new)


def test_an_untrained_model_is_measured_in_fp64_there_too(shared, convert, release):
    _, report = convert(shared("v5.0_p6"), repo=stock.root_of(release("v5.0")))
    parity = report.repo_parity
    assert parity.passed
    assert parity.precision == "fp64"
    assert parity.outputs[0].tolerance == 0.05


def test_the_help_says_that_it_runs_code(cli):
    assert "RUNS THAT CODE" in " ".join(cli("convert", "--help").stdout.split())
