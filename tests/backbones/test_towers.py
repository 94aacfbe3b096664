"""Features are those of the libraries' own plain forward pass, and bad backbones are refused."""

import json
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from threading import Thread

import numpy as np
import pytest
import torch
import transformers as hf
from PIL import Image
from safetensors.torch import load_file, save_file

from dmharness.backbones import checkpoints
from dmharness.backbones.checkpoints import BackboneError, in_folder, locate
from dmharness.backbones.photographs import read_photograph
from dmharness.errors import DataError

MODULES = [
    {"path": path, "type": f"sentence_transformers.models.{kind}"}
    for path, kind in [("", "Transformer"), ("1_Pooling", "Pooling"), ("2_Dense", "Dense")]
]


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def files(photographs):
    return [str(file) for file in sorted(photographs.glob("*/1?.png"))[::2]]


def assert_same_directions(found, expected):
    expected = torch.nn.functional.normalize(torch.stack([each.flatten() for each in expected]))
    np.testing.assert_allclose(found, expected, atol=2e-5)


def states(folder, texts, **options):
    """Return the states [tokens, width] of each text by itself, and so without padding."""
    tokenizer, model = (each.from_pretrained(folder) for each in (hf.AutoTokenizer, hf.AutoModel))
    return [model(**tokenizer(text, return_tensors="pt", **options))[0][0] for text in texts]


def test_a_timm_model_matches_timm(embedder, files):
    import timm

    checkpoint = locate("timm/resnet18.a1_in1k", Path())
    model = timm.create_model("resnet18.a1_in1k").eval()
    model.load_state_dict(load_file(checkpoint.folder / "model.safetensors"))
    model.reset_classifier(0)
    transform = timm.data.create_transform(**timm.data.resolve_data_config(model=model))
    expected = [model(transform(Image.open(file))[None]) for file in files[:2]]
    assert_same_directions(embedder(checkpoint).computed("image", files[:2]), expected)
    assert len(checkpoint.revision) == 40
    pinned = locate(f"timm/resnet18.a1_in1k@{checkpoint.revision}", Path(), download=False)
    assert pinned.folder == checkpoint.folder


def test_a_sentence_transformer_takes_the_mean_of_its_first_256_tokens(embedder):
    checkpoint = locate("sentence-transformers/all-MiniLM-L6-v2", Path())
    texts = ["A short one.", "so " * 260 + "terrible " * 40, "Ünïcode ☃ and more"]
    expected = states(checkpoint.folder, texts, truncation=True, max_length=256)
    found = embedder(checkpoint).computed("text", texts)
    assert_same_directions(found, [each.mean(0) for each in expected])


def test_a_classifier_without_a_pooler_gives_its_class_token(embedder, tiny, files):
    model = hf.ViTForImageClassification.from_pretrained(tiny / "vit").vit
    processor = hf.AutoImageProcessor.from_pretrained(tiny / "vit")
    expected = [model(**processor(Image.open(f), return_tensors="pt"))[0][0, 0] for f in files]
    assert_same_directions(embedder(tiny / "vit").computed("image", files), expected)


def test_clip_gives_either_tower(embedder, tiny, files, reviews):
    kinds = hf.AutoModel, hf.AutoTokenizer, hf.AutoImageProcessor
    model, tokenizer, processor = (kind.from_pretrained(tiny / "clip") for kind in kinds)
    inputs = {**tokenizer(reviews[:9], padding=True, return_tensors="pt")}
    inputs |= processor([Image.open(file) for file in files], return_tensors="pt")
    expected, clip = model(**inputs), embedder(tiny / "clip")
    assert_same_directions(clip.computed("image", files), expected.image_embeds)
    assert_same_directions(clip.computed("text", reviews[:9]), expected.text_embeds)


@pytest.mark.parametrize(
    ("settings", "pool"),
    [
        (None, lambda x: x.mean(0)),
        ({"pooling_mode_cls_token": True}, lambda x: x[0]),
        ({"pooling_mode": "lasttoken"}, lambda x: x[-1]),
        ({"pooling_mode_weightedmean_tokens": True}, lambda x: (torch.arange(len(x)) + 1.0) @ x),
        (
            {"pooling_mode_mean_sqrt_len_tokens": True, "pooling_mode_max_tokens": True},
            lambda x: torch.cat([x.amax(0), x.sum(0) / len(x) ** 0.5]),
        ),
    ],
)
def test_text_is_pooled_as_the_model_says(embedder, copy_of, reviews, settings, pool):
    files = settings and {"modules.json": MODULES[:2], "1_Pooling/config.json": settings}
    folder, texts = copy_of("bert", files), [*reviews[:12], "film " * 99]
    expected = map(pool, states(folder, texts, truncation=True, max_length=24))
    assert_same_directions(embedder(folder).computed("text", texts), [*expected])


@pytest.mark.parametrize("kind", ["roberta", "t5"])
def test_other_encoders_of_text(embedder, copy_of, kind):
    sizes = {"vocab_size": 17, "hidden_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}
    if kind == "roberta":
        config = hf.RobertaConfig(max_position_embeddings=21, pad_token_id=0, **sizes)
        model, limit = hf.RobertaModel(config, add_pooling_layer=False), 20
    else:
        model, limit = hf.T5EncoderModel(hf.T5Config(d_ff=8, **sizes)), 512
    names = {"model_input_names": ["input_ids", "attention_mask"]}
    model.eval().save_pretrained(folder := copy_of("bert", {"tokenizer_config.json": names}))
    tokenizer, texts = hf.AutoTokenizer.from_pretrained(folder), ["good", "very bad " * 300]
    inputs = (tokenizer(t, return_tensors="pt", truncation=True, max_length=limit) for t in texts)
    expected = [model(**each)[0][0].mean(0) for each in inputs]
    assert_same_directions(embedder(folder).computed("text", texts), expected)


def test_a_dense_module_follows_the_pooling(embedder, copy_of, reviews):
    dense = {"in_features": 16, "out_features": 5, "bias": True}
    dense["activation_function"] = "torch.nn.modules.activation.Tanh"
    files = {"1_Pooling/config.json": {"pooling_mode": "cls"}, "2_Dense/config.json": dense}
    folder, linear = copy_of("bert", files | {"modules.json": MODULES}), torch.nn.Linear(16, 5)
    save_file(linear.state_dict(prefix="linear."), folder / "2_Dense/model.safetensors")
    expected = [linear(each[0]).tanh() for each in states(folder, reviews[:3])]
    assert_same_directions(embedder(folder).computed("text", reviews[:3]), expected)


def test_a_photograph_is_turned_upright(tmp_path):
    stored, exif = Image.new("RGB", (4, 2)), Image.Exif()
    stored.putpixel((0, 0), (255, 0, 0))
    exif[0x0112] = 6  # A viewer turns it clockwise.
    stored.save(tmp_path / "a.png", exif=exif)
    shown = read_photograph(str(tmp_path / "a.png"))
    assert (shown.size, shown.getpixel((1, 0))) == ((2, 4), (255, 0, 0))


@pytest.mark.parametrize(
    ("mode", "stored", "shown"),
    [
        ("L", 90, (90, 90, 90)),
        ("I;16", 257 * 90, (90, 90, 90)),
        ("F", 0.2, (51, 51, 51)),
        ("CMYK", (255, 0, 0, 0), (0, 255, 255)),
        ("RGBA", (9, 9, 9, 0), (255, 255, 255)),
        ("LA", (0, 204), (51, 51, 51)),
    ],
)
def test_any_mode_becomes_opaque_rgb(tmp_path, mode, stored, shown):
    Image.new(mode, (3, 3), stored).save(tmp_path / "a.tiff")
    assert read_photograph(str(tmp_path / "a.tiff")).getpixel((1, 1)) == shown


@pytest.mark.parametrize("kept", [0, 500, None])
def test_an_unreadable_photograph_is_named(embedder, tiny, files, tmp_path, kept):
    if kept is not None:
        (tmp_path / "cut.png").write_bytes(Path(files[0]).read_bytes()[:kept])
    with pytest.raises(DataError, match=r"cut\.png (is damaged|cannot be read)"):
        embedder(tiny / "vit").cached("image", [*files, str(tmp_path / "cut.png")])


def test_a_pickle_is_never_read(copy_of):
    folder = copy_of("bert")
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(BackboneError, match=r"has no model\.safetensors"):
        in_folder("mine", folder)
    index = {"weight_map": {"pooler.dense.bias": "pytorch_model.bin"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(BackboneError, match=r"has no model\.safetensors"):
        in_folder("mine", folder)


def test_a_models_own_code_is_never_run(embedder, copy_of, tmp_path):
    own = {"model_type": "own", "auto_map": {"AutoConfig": "own.C", "AutoModel": "own.M"}}
    folder = copy_of("bert", {"config.json": own})
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(BackboneError, match="needs code of its own"):
        embedder(folder).computed("text", ["good"])
    assert not (tmp_path / "ran").exists()


def test_missing_weights_are_not_made_up(embedder, copy_of):
    with pytest.raises(BackboneError, match=r"lacks 16 of its weights, such as encoder\.layer\.2"):
        embedder(copy_of("bert", {"config.json": {"num_hidden_layers": 3}})).computed("text", ["a"])


def test_damaged_weights_are_reported(embedder, copy_of):
    (folder := copy_of("bert")).joinpath("model.safetensors").write_bytes(b"cut")
    with pytest.raises(BackboneError, match="'bert' cannot be loaded"):
        embedder(folder).computed("text", ["good"])


def test_a_missing_extra_is_named(tiny, monkeypatch):
    monkeypatch.setattr(checkpoints, "find_spec", {"timm": "found"}.get)
    with pytest.raises(BackboneError, match=r"needs transformers\..* extra `backbones`"):
        locate("bert", tiny)


@pytest.mark.parametrize(
    ("name", "cause"),
    [("./absent", "does not exist"), ("a/b/c", "neither a folder nor"), (".", "no config.json")],
)
def test_a_wrong_name_is_explained(tiny, name, cause):
    with pytest.raises(BackboneError, match=cause):
        locate(name, tiny)


def test_a_model_that_the_hub_lacks_is_explained(tmp_path, monkeypatch):
    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(404)

    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", address)
        with pytest.raises(BackboneError, match="neither a folder nor a model"):
            locate("nobody/nothing", tmp_path)
        server.shutdown()
    with pytest.raises(BackboneError, match="not on this machine, and could not be downloaded"):
        locate("nobody/nothing", tmp_path)
