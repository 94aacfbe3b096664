import subprocess
import sys

import pytest

from dmharness import cli
from dmharness.checks.suite import Subject
from dmharness.checks.targets import SUITES
from dmharness.registry import as_plugin


@pytest.fixture
def cli_in_folder(tmp_path, monkeypatch, capsys):
    """Gives the exit status, and what was printed on each stream."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def call(*words):
        monkeypatch.setattr("sys.argv", ["dmharness", *map(str, words)])
        with pytest.raises(SystemExit) as ended:
            cli.main()
        printed = capsys.readouterr()
        return ended.value.code, printed.out, printed.err

    return call


@pytest.fixture
def python(tmp_path):
    def python(*words):
        done = subprocess.run(
            [sys.executable, *words], cwd=tmp_path, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return python


@pytest.fixture
def pip_install(python, tmp_path, monkeypatch):
    """Offline, and into a folder that only this test has on its path."""

    def pip_install(*folders):
        offline = ["--no-index", "--no-build-isolation", "--disable-pip-version-check"]
        python("-m", "pip", "install", *offline, "--target", "site", *folders)
        monkeypatch.syspath_prepend(tmp_path / "site")

    return pip_install


@pytest.fixture(scope="session")
def verdict():
    def verdict(kind, name, plugin, **given):
        (check,) = (check for check in SUITES[kind] if check.name == name)
        return check(Subject(as_plugin(plugin), **given))

    return verdict
