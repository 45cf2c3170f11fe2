"""A wheel built from the source distribution holds only `tilewise`, and runs outside the checkout."""

import shutil
import tarfile
import zipfile
from pathlib import Path

from helpers import run_python

ROOT = Path(__file__).parents[1]


def build(kind, source, out):
    run_python("-c", f"from setuptools import build_meta; build_meta.build_{kind}({str(out)!r})", cwd=source)
    return next(out.iterdir())


def test_the_wheel(tmp_path):
    ignored = shutil.ignore_patterns(".*", "build", "results", "reports", "*.egg-info", "__pycache__")
    source = shutil.copytree(ROOT, tmp_path / "source", symlinks=True, ignore=ignored)
    with tarfile.open(build("sdist", source, tmp_path / "sdist")) as archive:
        archive.extractall(tmp_path / "unpacked", filter="data")
    site = tmp_path / "site"
    with zipfile.ZipFile(build("wheel", next((tmp_path / "unpacked").iterdir()), tmp_path / "wheel")) as wheel:
        wheel.extractall(site)

    assert [path.name for path in site.iterdir() if path.suffix != ".dist-info"] == ["tilewise"]
    for folder in ("kernels", "autograd", "nn", "benchmarks"):
        for path in (ROOT / folder).rglob("*.*"):
            assert "__pycache__" in path.parts or (site / "tilewise" / path.relative_to(ROOT)).exists()
    program = (
        f"import sys; sys.path.insert(0, {str(site)!r}); import tilewise.benchmarks.cli as cli; print(cli.__file__)"
    )
    assert run_python("-c", program, cwd=tmp_path).startswith(str(site))
