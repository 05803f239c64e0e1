"""What cannot run says in one line what it needs."""

import subprocess
import sys

import pytest

import partco_lightning
from partco_lightning import requirements

IS_OLD = sys.version_info < (3, 10)


@pytest.mark.skipif(not IS_OLD, reason="needs a Python below 3.10")
@pytest.mark.parametrize(
    "arguments",
    [
        ["-m", "partco_lightning", "fit", "--config", "cub.yaml"],
        ["-m", "partco_lightning", "discover", "photos"],
        ["-m", "partco_lightning", "doctor"],
        ["-c", "from partco_lightning import GCDDataModule"],
        ["-c", "from partco_lightning.methods import SimGCD"],
    ],
)
def test_an_old_python_is_named(arguments):
    run = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    assert run.returncode == 1
    assert "needs Python 3.10" in run.stderr.splitlines()[-1]
    assert arguments[0] == "-c" or len(run.stderr.splitlines()) == 1


def pretend(monkeypatch, **versions):
    installed = requirements.installed
    monkeypatch.setattr(requirements, "installed", lambda name: versions.get(name, installed(name)))


@pytest.mark.skipif(IS_OLD, reason="needs Python 3.10")
def test_an_old_package_is_named_where_it_matters(monkeypatch):
    pretend(monkeypatch, lightning="2.1.0")
    with pytest.raises(ImportError, match=r"lightning 2\.1\.0.*pip install 'lightning>=2\.6'$"):
        partco_lightning.discover  # noqa: B018
    assert partco_lightning.Discoverer(3).num_classes == 3


@pytest.mark.skipif(IS_OLD, reason="needs Python 3.10")
def test_all_missing_packages_are_named_at_once(monkeypatch):
    pretend(monkeypatch, timm=None, jinja2=None)
    named = pytest.raises(ImportError, match="jinja2 is missing, timm is missing")
    with named, requirements.importing("partco fit"):
        import a_module_that_is_missing  # noqa: F401


def test_the_callback_without_a_lightning_says_so():
    program = """
import sys
sys.modules["lightning"] = sys.modules["pytorch_lightning"] = None
from partco_lightning import PartCoCallback
"""
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "needs lightning or pytorch_lightning 2.0" in run.stderr.splitlines()[-1]
