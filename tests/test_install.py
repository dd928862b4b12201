"""Installed outside the checkout, the package is whole."""

import os
import shutil
import subprocess
import sys

import pytest

from tests import material

pytestmark = pytest.mark.slow

PIP = [sys.executable, "-m", "pip", "--quiet"]
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation"]


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_demo_and_a_conversion(small, tmp_path, route):
    if route == "git" and not shutil.which("git"):
        pytest.skip("needs git")
    source = tmp_path / "source"
    site = tmp_path / "site"
    shutil.copytree(material.PROJECT, source, ignore=shutil.ignore_patterns(".*", "tests", "__pycache__"))
    if route == "wheel":
        subprocess.run([*PIP, "wheel", *OFFLINE, "--wheel-dir", tmp_path, source], check=True)
        (requirement,) = tmp_path.glob("*.whl")
    else:
        git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "All"]):
            subprocess.run([*git, *arguments], check=True)
        requirement = f"git+{source.as_uri()}"
    subprocess.run([*PIP, "install", *OFFLINE, "--target", site, requirement], check=True)
    shutil.rmtree(source)
    assert all((site / "yolosurgery" / name).exists() for name in ("py.typed", "report/templates/parts.html"))

    def output_of(*command):
        environment = {**os.environ, "PYTHONPATH": str(site)}
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=True).stdout

    assert str(site) in output_of(sys.executable, "-c", "import yolosurgery; print(yolosurgery.__file__)")
    assert "PASS" in output_of(site / "bin" / "yolosurgery", "demo")
    assert "PASS" in output_of(site / "bin" / "yolosurgery", "convert", small, "new.pt")
