import pytest

from dmharness.reporting import drawing, files


@pytest.fixture
def no_drawing(monkeypatch):
    """Empty images with true stamps, for tests that are not about pixels."""
    monkeypatch.setattr(
        drawing,
        "draw",
        lambda _, stamps: {
            kind: text.encode() + files.ENDINGS[kind] for kind, text in stamps.items()
        },
    )
