"""Tiny, randomly initialised backbones in folders, and data for them."""

import json
import shutil
from dataclasses import make_dataclass

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from rich.console import Console

import dmharness
from dmharness import Data, Dataset, Domain, Rows
from dmharness.backbones.checkpoints import in_folder
from dmharness.backbones.features import Embedder
from dmharness.backbones.inference import BatchedTower
from dmharness.execution import scoring

WORDS = ["good", "great", "bad", "awful", "the", "film", "book", "was", "very", "and", "it", "is"]
SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
SIZES["intermediate_size"] = 16
PIXELS = {"image_size": 16, "patch_size": 8, **SIZES}


@pytest.fixture(autouse=True)
def feature_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("DMHARNESS_FEATURES", str(tmp_path / "features"))
    return tmp_path / "features"


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder that holds `bert`, `vit` (a classifier, which has no pooler) and `clip`."""
    import transformers as hf

    folder = tmp_path_factory.mktemp("backbones")
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    tokenizer = hf.BertTokenizer(vocab={token: number for number, token in enumerate(tokens)})
    processor = hf.ViTImageProcessor(size={"height": 16, "width": 16})
    text = {"vocab_size": len(tokens), "max_position_embeddings": 24, **SIZES}
    ends = {"pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3}
    dual = hf.CLIPConfig(text_config=text | ends, vision_config=PIXELS, projection_dim=12)
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        parts = {
            "bert": [hf.BertModel(hf.BertConfig(**text)), tokenizer],
            "vit": [hf.ViTForImageClassification(hf.ViTConfig(**PIXELS)), processor],
            "clip": [hf.CLIPModel(dual), tokenizer, processor],
        }
    for name, own in parts.items():
        for part in own:
            part.save_pretrained(folder / name)
    return folder


@pytest.fixture
def copy_of(tiny, tmp_path):
    """Copies a backbone, and adds keys to its JSON files."""

    def copy_of(name, files=None, to=None):
        folder = shutil.copytree(tiny / name, tmp_path / (to or name))
        for file, content in (files or {}).items():
            (path := folder / file).parent.mkdir(exist_ok=True)
            whole = json.loads(path.read_text()) | content if path.exists() else content
            path.write_text(json.dumps(whole))
        return folder

    return copy_of


@pytest.fixture
def embedder():
    def embedder(backbone):
        found = backbone if hasattr(backbone, "revision") else in_folder(backbone.name, backbone)
        return Embedder(found, torch.device("cpu"), Console(quiet=True))

    return embedder


@pytest.fixture
def computed(monkeypatch):
    """Returns how many items have passed through a backbone since it was last called."""
    sizes, features = [], BatchedTower._features

    def spy(tower, inputs):
        sizes.append(len(output := features(tower, inputs)))
        return output

    monkeypatch.setattr(BatchedTower, "_features", spy)
    return lambda: sum(sizes.pop() for _ in range(len(sizes)))


@pytest.fixture(scope="session")
def photographs(tmp_path_factory):
    """A folder of 60 reddish and 60 bluish photographs."""
    folder, generator = tmp_path_factory.mktemp("data") / "photos", np.random.default_rng(0)
    for name, tint in {"red": (120, 0, 0), "blue": (0, 0, 120)}.items():
        (folder / name).mkdir(parents=True)
        for number in range(60):
            pixels = generator.integers(130, size=(70 + number % 7, 90, 3)) + tint
            Image.fromarray(pixels.astype(np.uint8)).save(folder / name / f"{number}.png")
    return folder


@pytest.fixture(scope="session")
def reviews():
    """Distinct texts of many lengths. Every other one praises."""
    generator, verdicts = np.random.default_rng(0), ("bad awful ", "good great ")
    return [
        verdicts[row % 2] * 3 + " ".join(generator.choice(WORDS[4:], 2 + row % 9)) + f" {row}"
        for row in range(300)
    ]


@pytest.fixture
def table(reviews):
    generator = np.random.default_rng(0)
    frame = pd.DataFrame({"review": reviews, "age": generator.normal(40, 9, 300).round(1)})
    return frame.assign(sex=generator.choice(["f", "m"], 300), liked=["no", "yes"] * 150)


@pytest.fixture
def shops(reviews):
    """A plugin's dataset, with two domains of text."""

    class Shops(Dataset):
        name = "shops"

        def load(self, paths):
            def rows(start, end):
                return Rows(pd.DataFrame({"text": reviews[start:end]}), np.arange(start, end) % 2)

            source = Domain("books", rows(0, 120), rows(120, 150))
            target = Domain("films", rows(150, 270), rows(270, 300))
            return Data(("no", "yes"), source, target, media={"text": "text"})

    return Shops


@pytest.fixture
def run(tmp_path, shops, monkeypatch):
    monkeypatch.setattr("dmharness.reporting.leaderboard.write", lambda folder: [])
    # The intrinsic measures would take most of the time of so short a run.
    monkeypatch.setattr(scoring, "measure", lambda *_, **__: make_dataclass("Measures", [])())

    def run(spec, jobs=1, **options):
        return dmharness.run(spec, tmp_path / "out", jobs=jobs, add=shops, quiet=True, **options)

    return run
