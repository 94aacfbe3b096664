"""Training a backbone's own weights."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import transformers as hf
from PIL import Image
from safetensors.numpy import load_file
from torch.nn import functional

import dmharness
from dmharness import Data, Domain, Rows
from dmharness.backbones.checkpoints import in_folder, locate
from dmharness.backbones.features import embedded
from dmharness.backbones.fine_tuning import FineTuned
from dmharness.errors import UserError
from dmharness.preprocessing.fitting import fit_preprocessor
from dmharness.reporting.results import load
from dmharness.training.optimiser import StackedAdamW

CPU = torch.device("cpu")
RESNET = "timm/resnet18.a1_in1k"
DEVICES = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")),
]


def spec_of(task, model, methods=("erm",), seeds=1, trials=0, **train):
    tasks = [{"task": "calibration", **task, "model": model}]
    sizes = {"seeds": seeds, "trials": trials, "train": {"steps": 10, **train}}
    return {"methods": [*methods], "tasks": tasks, "rivals": False, **sizes}


def trained(checkpoint, modality, blocks):
    names = FineTuned(checkpoint, [modality], blocks, CPU).parameters
    return [name.removeprefix(f"{modality}.network.") for name in names]


def test_the_last_blocks_of_a_resnet():
    checkpoint = locate(RESNET, Path())
    blocks = {".".join(name.split(".")[1:3]) for name in trained(checkpoint, "image", 3)}
    assert blocks == {"layer3.1", "layer4.0", "layer4.1"}
    with pytest.raises(UserError, match=r"has 8 blocks, and `model.fine_tune` asks for 9"):
        trained(checkpoint, "image", 9)


def test_the_last_block_of_a_transformer_and_what_follows_it(tiny):
    names = [name for name, _ in hf.AutoModel.from_pretrained(tiny / "bert").named_parameters()]
    last = [name for name in names if name.startswith(("encoder.layer.1.", "pooler."))]
    assert trained(in_folder("bert", tiny / "bert"), "text", 1) == last
    assert trained(in_folder("bert", tiny / "bert"), "text", "all") == names


@pytest.mark.parametrize(
    ("modality", "parts"),
    [("image", {"vision_model", "visual_projection"}), ("text", {"text_model", "text_projection"})],
)
@pytest.mark.parametrize("blocks", [1, "all"])
def test_only_the_tower_that_is_used_is_trained(tiny, modality, parts, blocks):
    names = trained(in_folder("clip", tiny / "clip"), modality, blocks)
    assert {name.split(".")[0] for name in names} == parts


def test_the_network_sees_the_changed_backbone_encoded_as_the_frozen_one(tiny, table, embedder):
    frame = table[["age", "review"]][:20].copy()
    frame.loc[3, "review"] = ""
    rows = Rows(frame, np.arange(20) % 2)
    data = Data(("no", "yes"), Domain("", rows, rows), media={"review": "text"})
    features = embedded(data, embedder(tiny / "bert").computed).source.train.features
    encoder = fit_preprocessor(features, rows.labels, np.ones(20, bool))
    inputs, media = encoder(features), encoder.media(features, np.arange(20))

    backbone = FineTuned(in_folder("bert", tiny / "bert"), ["text"], "all", CPU)
    np.testing.assert_allclose(backbone.in_prediction(inputs, media), inputs, atol=1e-4)
    generator = np.random.default_rng(0)
    state = {name: generator.normal(each, 0.1) for name, each in backbone.state.items()}
    backbone.restore(state)

    model = hf.AutoModel.from_pretrained(tiny / "bert")
    model.load_state_dict({k.split(".", 2)[2]: torch.tensor(v) for k, v in state.items()})
    tokenizer = hf.AutoTokenizer.from_pretrained(tiny / "bert")
    vectors = [model(**tokenizer(t, return_tensors="pt"))[0].mean(1) for t in frame["review"]]
    units = functional.normalize(torch.cat(vectors)).detach().numpy()
    expected = inputs.copy()
    expected[:, -16:] = (units - encoder.arrays["mean"][-16:]) / encoder.arrays["deviation"][-1]
    expected[3] = inputs[3]
    assert np.abs(expected - inputs).max() > 0.1
    np.testing.assert_allclose(backbone.in_prediction(inputs, media), expected, atol=1e-3)
    seen = backbone.in_training(torch.from_numpy(inputs), media, None)
    np.testing.assert_allclose(seen.detach(), expected, atol=1e-3)


def test_a_convolution_without_a_replica_axis_trains_as_with_adamw():
    torch.manual_seed(0)
    ours, theirs = (torch.nn.Conv2d(3, 4, 2) for _ in range(2))
    ours.load_state_dict(theirs.state_dict())
    weights, images = (
        [*ours.to(memory_format=torch.channels_last).parameters()],
        torch.randn(5, 3, 4, 4),
    )
    stacked = StackedAdamW([(weights, torch.tensor([0.01]), torch.zeros(1))], unstacked=weights)
    plain = torch.optim.AdamW(theirs.parameters(), 0.01, weight_decay=0)
    for _ in range(5):
        stacked.step(ours(images).square().mean()[None], torch.ones(()))
        plain.zero_grad()
        theirs(images).square().mean().backward()
        plain.step()
    torch.testing.assert_close(ours.weight, theirs.weight)


@pytest.mark.parametrize("device", DEVICES)
def test_it_learns_what_frozen_features_hide_and_predicts_as_it_was_tested(
    run, copy_of, table, tmp_path, device
):
    folder = copy_of("bert")
    model = hf.AutoModel.from_pretrained(folder)
    words = model.embeddings.word_embeddings.weight.detach()
    words[5:9] = words[5].clone()  # It cannot tell "good" and "great" from "bad" and "awful".
    model.save_pretrained(folder)
    dataset = {"file": table[:240], "test": table[240:], "label": "liked"}
    options = {"backbone": folder, "fine_tune": [0, "all"]}
    spec = spec_of({"dataset": dataset}, options, seeds=2, steps=30, backbone_learning_rate=3e-3)
    results = run(spec, device=device)
    frozen, tuned = results[results["method"] == "erm"].groupby("table")["accuracy"].mean()
    assert (frozen < 0.75, tuned) == (True, 1)

    titles = [each.subject for each in load(tmp_path / "out")[1]]
    assert titles == ["data", "data (whole backbone fine-tuned)"]

    (saved,) = tmp_path.glob("out/models/*=all")
    model = dmharness.load(saved)
    likelihoods = model.predict_proba(table[240:])[np.arange(60), np.arange(60) % 2]
    reported = model.provenance["metrics"]["nll_scaled"]
    assert -np.log(likelihoods).mean() == pytest.approx(reported, rel=1e-2, abs=1e-6)
    assert model.predict(table[240:]).tolist() == table["liked"][240:].tolist()


@pytest.mark.parametrize("device", DEVICES)
def test_adaptation_with_augmented_photographs(run, tiny, photographs, tmp_path, device):
    files = sorted(photographs.glob("*/*"))
    frame = pd.DataFrame({"photo": map(str, files), "colour": [f.parent.name for f in files]})
    dataset = {"file": frame[::2], "target": frame[1::2], "label": "colour"}
    task = {"task": "adaptation", "dataset": dataset, "centre_domains": True, "evaluate_on": "all"}
    model = {"backbone": tiny / "vit", "fine_tune": 1}
    spec = spec_of(task, model, ["mmd+consistency"], trials=2, augment="affine", batch_size=16)
    results = run(spec, device=device)
    assert set(results["status"]) == {"ok"}
    trials = pd.read_csv(tmp_path / "out/trials.csv")
    assert trials["train.backbone_learning_rate"].between(3e-6, 1e-4).all()


def test_a_pretrained_resnet_moves_only_its_last_block_and_at_its_own_rate(run, tmp_path):
    generator = np.random.default_rng(0)
    for name, tint in {"red": (120, 0, 0), "blue": (0, 0, 120)}.items():
        (folder := tmp_path / "photos" / name).mkdir(parents=True)
        for number in range(20):
            pixels = generator.integers(130, size=(70, 90, 3)) + tint
            Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{number}.png")
    model = {"backbone": RESNET, "fine_tune": 1}
    options = {"steps": 3, "batch_size": 4, "backbone_learning_rate": 1e-5, "early_stopping": False}
    run(spec_of({"dataset": {"file": str(tmp_path / "photos")}}, model, **options))

    (file,) = tmp_path.glob("out/models/*/model.safetensors")
    prefix = "backbone0.image.network.timm_model."
    stored = {k.removeprefix(prefix): v for k, v in load_file(file).items() if "backbone" in k}
    published = load_file(locate(RESNET, Path()).folder / "model.safetensors")
    assert {name[:8] for name in stored} == {"layer4.1"}
    # Adam's step is at most about the rate, and the three steps' shares of it sum to 1.5.
    moves = [np.abs(values - published[name]).max() for name, values in stored.items()]
    assert 0.5e-5 < min(moves) <= max(moves) < 2e-5
    assert dmharness.load(file.parent).predict_proba([folder / "0.png"]).shape == (1, 2)


@pytest.mark.parametrize(
    ("model", "train", "message"),
    [
        ({"backbone": None, "fine_tune": 1}, {}, "`fine_tune` needs a `backbone`"),
        ({"fine_tune": True}, {}, "give the number of last blocks to train, or `all`"),
        ({"fine_tune": 3}, {}, "has 2 blocks, and `model.fine_tune` asks for 3"),
        ({}, {"backbone_learning_rate": 1e-4}, "no effect, because `model.fine_tune` is not set"),
        ({"fine_tune": 1}, {"augment": "affine"}, "`train.augment` has no effect"),
    ],
)
def test_what_cannot_be_fine_tuned_is_refused(run, tiny, tmp_path, model, train, message):
    spec = spec_of({"dataset": "shops"}, {"backbone": tiny / "bert", **model}, **train)
    with pytest.raises(UserError, match=message):
        run(spec)
    assert not list(tmp_path.glob("out/runs/*.json"))


@pytest.mark.parametrize("name", ["train", "validation", "test"])
def test_a_task_that_changes_the_inputs_is_refused(tiny, shops, installed, tmp_path, name):
    class Doubled(installed.tasks["calibration"].plugin):
        name = "doubled"

        def prepare(self, *given):
            problem = super().prepare(*given)
            split = getattr(problem, name)
            return replace(problem, **{name: replace(split, inputs=2 * split.inputs)})

    task = {"task": "doubled", "dataset": "shops"}
    spec = spec_of(task, {"backbone": tiny / "bert", "fine_tune": 1})
    with pytest.raises(UserError, match="the task 'doubled' changes the inputs"):
        dmharness.run(spec, tmp_path / "out", add=[shops, Doubled], quiet=True)
