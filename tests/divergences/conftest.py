import pytest
import torch

from dmharness.divergences import arrays, pairwise_torch, panels


@pytest.fixture(params=["numba", "numba in blocks", "torch", "torch in blocks"])
def backend(request, monkeypatch):
    """Runs a test on each backend, with costs stored and with costs made in blocks."""
    if request.param.startswith("torch"):
        monkeypatch.setattr(arrays, "NUMPY_ON_CPU", False)
    if request.param.endswith("blocks"):
        monkeypatch.setattr(panels, "STORED_BYTES", 0)
        monkeypatch.setattr(pairwise_torch, "BLOCK_BYTES", 20_000)


@pytest.fixture(autouse=True)
def _seeded_on_one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def relative_error():
    def error(found, expected):
        return float(((found - expected).norm() / expected.norm()).detach())

    return error
