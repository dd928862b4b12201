"""Windows, odd locales, signals and streams that fail, each imitated as far as this system allows."""

import errno
import io
import os
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import ultralytics  # noqa: F401  which replaces Pillow's `open`
from click.testing import CliRunner

import yolosurgery
from tests import forks
from yolosurgery import InputError, OutputError
from yolosurgery.backends.open_model import open_runner
from yolosurgery.backends.repo.runner import Repo
from yolosurgery.cli import main
from yolosurgery.pipeline import convert
from yolosurgery.report import page

pytestmark = pytest.mark.slow

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and devices")
TOOL = [sys.executable, "-m", "yolosurgery"]
AS_ON_WINDOWS = """
import functools, os
def fdopen(descriptor, mode="r", *arguments, real=os.fdopen, **options):
    return real(descriptor, mode, *arguments, **options, **({} if "b" in mode else {"newline": "\\r\\n"}))
os.fdopen = fdopen
"""


def test_a_repo_with_windows_pipes_and_a_path_from_python_3_13(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(AS_ON_WINDOWS)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    plain = forks.save(forks.model(), tmp_path / "plain.pt", opt={"data": Path("data.yaml")})
    named = f"c{type(Path()).__module__}\n{type(Path()).__name__}\n".encode()
    with zipfile.ZipFile(plain) as source, zipfile.ZipFile(tmp_path / "windows.pt", "w") as archive:
        assert named in source.read("plain/data.pkl")
        for name in source.namelist():
            archive.writestr(name, source.read(name).replace(named, b"cpathlib._local\nWindowsPath\n"))
    runner = open_runner(tmp_path / "windows.pt", repo=Repo(forks.FOLDER, sys.executable, timeout=300))
    try:
        assert runner.run(forks.tiny.images()).arrays["output0"].equal(forks.rows(forks.model()))

        class Closed(io.RawIOBase):
            def write(self, content):
                raise OSError(errno.EINVAL, "Invalid argument")

        runner._child._process.kill()
        runner._child._process.stdin.close()
        runner._child._process.stdin = Closed()
        with pytest.raises(InputError, match="cannot run"):
            runner.run(forks.tiny.images())
    finally:
        runner.close()


def test_a_quoted_glob_is_not_expanded_on_windows(small, photos, monkeypatch, capsys):
    monkeypatch.setattr("click.core.os", type("Windows", (), {**vars(os), "name": "nt"}))
    arguments = ["verify", small, small, "--images", photos / "0[01].jpg", "--imgsz", 64]
    monkeypatch.setattr(sys, "argv", ["yolosurgery", *map(str, arguments)])
    with pytest.raises(SystemExit) as ending:
        main()
    assert ending.value.code == 0
    assert "2 images" in capsys.readouterr().out


@pytest.mark.parametrize("encoding", ["cp1251", "cp437"])
def test_a_pipe_that_lacks_our_signs(small, tmp_path, encoding):
    def printed(*arguments):
        result = CliRunner(charset=encoding).invoke(main, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == 0
        return result.stdout_bytes.decode(encoding)

    assert "one 6x6 convolution" in printed("convert", "--help")
    report = printed("convert", small, tmp_path / "猫.pt")
    assert "Focus 3x3 -> Conv 6x6/2" in report
    assert "\\u732b.pt" in report
    assert "?" not in report


@posix_only
def test_a_name_that_the_c_locale_cannot_spell(small, tmp_path):
    yolosurgery.export(small, tmp_path / "модель.onnx", imgsz=64)
    locale = {**os.environ, "LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    result = subprocess.run([*TOOL, "verify", small, tmp_path / "модель.onnx"], env=locale, capture_output=True)
    assert result.returncode == 0, result.stderr


@posix_only
def test_a_hangup_leaves_no_temporary_file(small, cli, tmp_path, monkeypatch):
    previous = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    monkeypatch.setattr(convert, "judge_rewrites", lambda *_: signal.raise_signal(signal.SIGHUP))
    try:
        assert cli("convert", small, tmp_path / "new.pt").exit_code == 130
    finally:
        signal.signal(signal.SIGHUP, previous)
    assert list(tmp_path.iterdir()) == [small]


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_a_closed_or_full_stdout_gives_no_traceback(small):
    reading, closed = os.pipe()
    os.close(reading)
    with open("/dev/full", "wb") as full, open(closed, "wb") as gone:
        for stdout, arguments, status in ((full, [small], 2), (gone, [small], 0), (full, ["--help"], 2)):
            result = subprocess.run([*TOOL, "inspect", *arguments], stdout=stdout, stderr=subprocess.PIPE, text=True)
            assert (result.returncode, result.stderr.count("\n")) == (status, bool(status)), result.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="needs a folder that not even root can write to")
def test_outputs_are_tried_before_the_work(small, converted, tmp_path, monkeypatch):
    monkeypatch.setattr(convert, "rewrite_checkpoint", None)
    for report in ("/proc/page.html", tmp_path / f"{'long' * 80}.html"):
        with pytest.raises(OutputError, match="Cannot write"):
            converted(small, report=report)


def test_a_page_that_fails_late_does_not_cost_the_model(small, tmp_path, monkeypatch):
    def full(*arguments, **options):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(page.Path, "write_text", full)
    with pytest.raises(OutputError, match="new.pt passed and was written, but its page was not"):
        yolosurgery.convert(small, tmp_path / "new.pt", report=tmp_path / "page.html")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["new.pt", small.name]


def test_what_is_no_image_installs_nothing(small, monkeypatch):
    monkeypatch.setattr("ultralytics.utils.checks.check_requirements", None)
    monkeypatch.setattr("PIL.Image.open", sys.modules["ultralytics.utils.patches"].image_open)
    with pytest.raises(InputError, match="not an image in a format"):
        yolosurgery.focus_phases(small)
