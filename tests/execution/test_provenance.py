import importlib
import pickle
import sys
from types import ModuleType

import pytest

import dmharness
from dmharness.errors import PluginError
from dmharness.execution import sources
from dmharness.execution.provenance import Code
from dmharness.execution.shipment import Shipment
from dmharness.execution.sources import Source


@pytest.fixture
def importable(tmp_path, monkeypatch):
    """Modules written under `tmp_path` can be imported, and are forgotten after the test."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.syspath_prepend(tmp_path / "site-packages")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    yield
    for name in [name for name in sys.modules if name.startswith("own_")]:
        del sys.modules[name]


@pytest.mark.usefixtures("importable")
def test_every_module_of_a_plugin_and_the_libraries_that_it_uses_count(write, monkeypatch):
    write("own_plugin/__init__.py", "")
    write("own_plugin/main.py", "class Mine:\n    def loss(self):\n        import own_library")
    write("site-packages/own_library/__init__.py", "")
    monkeypatch.setattr(sources, "_distributions", lambda: {"own_library": ["own-library"]})
    monkeypatch.setattr(sources, "_versions", sources._versions.__wrapped__)

    def digest(constant, version):
        write("own_plugin/by/computed_name.py", f"POWER = {constant}")
        write("site-packages/own_library-1.dist-info/METADATA", f"Name: x\nVersion: {version}")
        importlib.invalidate_caches()
        code = Code([])
        found = code.digest(importlib.import_module("own_plugin.main").Mine)
        assert code.versions()["own-library"] == version
        return found

    first = digest(2, "1.0")
    assert digest(2, "1.0") == first
    assert len({first, digest(3, "1.0"), digest(2, "1.1")}) == 3


@pytest.mark.usefixtures("importable")
def test_an_installed_plugins_own_version_counts(write, monkeypatch):
    write("site-packages/own_built/__init__.py", "class Mine: ...")
    digests, plugin = set(), importlib.import_module("own_built").Mine
    for version in ("1.0", "1.1"):
        versions = {"own_built": {"own-built": version}}
        monkeypatch.setattr(sources, "_versions", lambda name, known=versions: known.get(name, {}))
        digests.add(Code([]).digest(plugin))
    assert len(digests) == 2


@pytest.mark.usefixtures("importable")
def test_a_module_imported_by_a_computed_name_counts(write):
    write("own_file.py", "held = __import__('own_' + 'constants')\nclass Mine: ...")
    digests = set()
    for power in (2, 3):
        write("own_constants.py", f"POWER = {power}")
        digests.add(Code([]).digest(importlib.import_module("own_file").Mine))
        del sys.modules["own_file"], sys.modules["own_constants"]
    assert len(digests) == 2


@pytest.mark.usefixtures("importable")
@pytest.mark.parametrize("statement", ["import own_folder.part", "from own_folder import part"])
def test_a_notebooks_function_depends_on_its_imports_and_not_on_its_kernel(
    write, monkeypatch, statement
):
    monkeypatch.setitem(sys.modules, "__main__", ModuleType("__main__"))

    def digest(kernel, power):
        write("own_folder/part.py", f"POWER = {power}")
        names = {"__name__": "__main__"}
        exec(compile(f"def gap(x, y): {statement}", f"ipykernel_{kernel}/1.py", "exec"), names)
        return Code([]).digest(dmharness.divergence(names["gap"]).method)

    assert digest(kernel=1, power=2) == digest(kernel=2, power=2) != digest(kernel=2, power=3)


def test_only_the_numerical_part_of_the_core_counts(cell_of):
    task = {"task": "fairness", "dataset": "toy"}
    counted = Code([]).shipment([cell_of("sinkhorn", task)]).digests
    parts = {name.removeprefix("dmharness.") for name in counted}
    assert {"training.loop", "divergences.transport", "metrics", "evaluation.measure"} <= parts
    others = ("reporting", "cli", "data.own", "data.files", "execution.store", "spec.loading")
    assert not [name for name in parts if name.startswith(others)]


@pytest.mark.usefixtures("importable")
def test_a_worker_says_how_its_code_differs(write, tmp_path):
    path = write("own_constants.py", "POWER = 1")
    modules = {"own_constants": Source(path, b"POWER = 2"), "dmharness.absent": Source(path, b"")}
    with pytest.raises(PluginError) as raised:
        Shipment.of(modules, {"numpy": "0.1", "own-library": "2"}, []).install()
    assert raised.match(r"numpy is \S+, not 0.1; own-library is missing, not 2; ")
    assert raised.match("own_constants.py differs; the module dmharness.absent is missing")


@pytest.mark.usefixtures("importable")
def test_modules_that_a_worker_lacks_are_imported_from_what_was_sent(tmp_path):
    texts = {
        "own_folder.package": ("package/__init__.py", b"from .part import POWER"),
        "own_folder.package.part": ("package/part.py", b"POWER = 7"),
    }
    modules = {name: Source(tmp_path / "far" / file, text) for name, (file, text) in texts.items()}
    pickle.loads(pickle.dumps(Shipment.of(modules, {}, []))).install()
    assert importlib.import_module("own_folder.package").POWER == 7
