"""A backbone's network for one modality, with the model's own preprocessing and pooling.

A tower is an ordinary torch module. Nothing here freezes it: that is up to whoever runs it.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from dmharness.backbones.checkpoints import WEIGHTS, Checkpoint, Modality
from dmharness.backbones.photographs import read_photograph
from dmharness.discovery import describe_failure
from dmharness.errors import UserError

Inputs = Mapping[str, Tensor]

SAFELY: dict[str, Any] = {"trust_remote_code": False, "local_files_only": True}
USUAL_TOKENS = 512
"""The length at which a text is cut if the model states no limit."""
NO_LIMIT = 1_000_000
"""A tokenizer without a limit states one above this."""


def collated(each: Sequence[Inputs]) -> Inputs:
    return {name: torch.cat([inputs[name] for inputs in each]) for name in each[0]}


class Tower(nn.Module, ABC):
    def __init__(self, checkpoint: Checkpoint) -> None:
        from transformers import AutoModel

        super().__init__()
        self.network, report = AutoModel.from_pretrained(
            checkpoint.folder,
            use_safetensors=True,
            dtype=torch.float32,
            output_loading_info=True,
            **SAFELY,
        )
        # transformers fills missing weights with random numbers. Classifiers often lack a pooler.
        missing = sorted(report["missing_keys"])
        self.has_pooler = not any("pooler" in key for key in missing)
        unused = ("pooler", "mask_token", "decoder.")
        if needed := [key for key in missing if not any(part in key for part in unused)]:
            raise checkpoint.error(f"lacks {len(needed)} of its weights, such as {needed[0]}")
        self.has_decoder = hasattr(self.network, "decoder")
        towers = ("get_image_features", "get_text_features")
        self.is_dual = all(hasattr(self.network, name) for name in towers)
        """Whether it has a tower for images and one for text, as CLIP does."""

    @abstractmethod
    def preprocess(self, items: Sequence[str]) -> Inputs:
        """Turn paths or texts into a batch on the CPU."""

    @abstractmethod
    def forward(self, inputs: Inputs) -> Tensor:
        """Return the features [n, width]."""


class ImageTower(Tower):
    def __init__(self, checkpoint: Checkpoint) -> None:
        from transformers import AutoImageProcessor

        super().__init__(checkpoint)
        reads_pixels = self.is_dual or self.network.main_input_name == "pixel_values"
        if self.has_decoder or not reads_pixels:
            raise checkpoint.error("is not an encoder of images")
        self._processor = AutoImageProcessor.from_pretrained(checkpoint.folder, **SAFELY)
        self._has_class_token = any("cls_token" in name for name in self.network.state_dict())
        # A masked autoencoder would hide most of each image at random.
        if hasattr(self.network.config, "mask_ratio"):
            self.network.config.mask_ratio = 0.0

    def preprocess(self, items: Sequence[str]) -> Inputs:
        # One at a time, so that a batch is never held at its full resolution.
        return collated([self._processor(read_photograph(p), return_tensors="pt") for p in items])

    def forward(self, inputs: Inputs) -> Tensor:
        output = (self.network.get_image_features if self.is_dual else self.network)(**inputs)
        features: Tensor | None = getattr(output, "pooler_output", None)
        if features is not None and self.has_pooler:
            return features.flatten(1)
        hidden: Tensor = output.last_hidden_state
        if hidden.ndim == 4:
            return hidden.mean((2, 3))
        return hidden[:, 0] if self._has_class_token else hidden.mean(1)


def _weighted_mean(hidden: Tensor, weights: Tensor) -> Tensor:
    return (hidden * weights).sum(1) / weights.sum(1).clamp(min=1)


POOLINGS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "cls": lambda hidden, mask: hidden[:, 0],
    "max": lambda hidden, mask: hidden.masked_fill(mask == 0, -torch.inf).amax(1),
    "mean": _weighted_mean,
    "mean_sqrt_len_tokens": lambda hidden, mask: _weighted_mean(hidden, mask) * mask.sum(1).sqrt(),
    "weightedmean": lambda hidden, mask: _weighted_mean(hidden, mask * mask.cumsum(1)),
    "lasttoken": lambda hidden, mask: _weighted_mean(
        hidden, mask * (mask.cumsum(1) == mask.sum(1, keepdim=True))
    ),
}
"""The poolings of sentence-transformers, in the order in which it concatenates them. Each takes
the tokens' states [n, tokens, width] and their mask [n, tokens, 1]."""


class TextTower(Tower):
    """It follows the modules of a sentence-transformers model. Any other gives its mean token."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        from transformers import AutoTokenizer

        super().__init__(checkpoint)
        config = self.network.config.get_text_config()
        if not self.is_dual and self.network.main_input_name != "input_ids":
            raise checkpoint.error("is not a model of text")
        if self.has_decoder:
            self.network = self.network.get_encoder()
        self._tokenizer = AutoTokenizer.from_pretrained(checkpoint.folder, **SAFELY)
        self._tokenizer.padding_side = "right"
        if self._tokenizer.pad_token is None:
            self._tokenizer.pad_token = self._tokenizer.eos_token

        own = checkpoint.settings("sentence_bert_config.json")
        limits = [own.get("max_seq_length") or self._tokenizer.model_max_length]
        # RoBERTa numbers its positions from after the padding token's.
        first = getattr(getattr(self.network, "embeddings", None), "padding_idx", -1) + 1
        limits.append((getattr(config, "max_position_embeddings", None) or 0) - first)
        self._tokens = min((each for each in limits if 0 < each < NO_LIMIT), default=USUAL_TOKENS)
        self._lower_case = own.get("do_lower_case", False)
        usage = checkpoint.settings("config_sentence_transformers.json")
        self._prompt = (usage.get("prompts") or {}).get(usage.get("default_prompt_name"), "")

        self._poolings, self.projection = ["mean"], nn.Sequential()
        for module in checkpoint.settings("modules.json"):
            kind, settings = module["type"].rpartition(".")[2], f"{module['path']}/config.json"
            if kind == "Pooling":
                self._poolings = _poolings(checkpoint.settings(settings.lstrip("/")))
            elif kind == "Dense":
                self.projection.extend(_dense(checkpoint, module["path"]))
            # All features are brought to unit length later, which is what Normalize does.
            elif kind not in ("Transformer", "Normalize"):
                raise checkpoint.error(f"has the module {module['type']}, which is not supported")

    def preprocess(self, items: Sequence[str]) -> Inputs:
        texts = [(self._prompt + text).strip() for text in items]
        # SigLIP reads its last position, and was trained with texts padded to the full length.
        inputs = self._tokenizer(
            [text.lower() for text in texts] if self._lower_case else texts,
            padding="max_length" if self.is_dual else "longest",
            truncation=True,
            max_length=self._tokens,
            return_tensors="pt",
        )
        return dict(inputs)

    def forward(self, inputs: Inputs) -> Tensor:
        if self.is_dual:
            features: Tensor = self.network.get_text_features(**inputs).pooler_output
            return features
        hidden = self.network(**inputs).last_hidden_state
        mask = inputs["attention_mask"][:, :, None].to(hidden.dtype)
        pooled = [POOLINGS[name](hidden, mask) for name in self._poolings]
        projected: Tensor = self.projection(torch.cat(pooled, 1))
        return projected


def _poolings(settings: Mapping[str, Any]) -> list[str]:
    """Newer models name their pooling, and older ones have a flag for each."""
    if named := settings.get("pooling_mode"):
        return [named] if isinstance(named, str) else list(named)
    flags = ("pooling_mode_{}", "pooling_mode_{}_token", "pooling_mode_{}_tokens")
    return [name for name in POOLINGS if any(settings.get(flag.format(name)) for flag in flags)]


def _dense(checkpoint: Checkpoint, path: str) -> nn.Sequential:
    settings, file = checkpoint.settings(f"{path}/config.json"), checkpoint.folder / path / WEIGHTS
    activation = settings.get("activation_function", "Tanh").rpartition(".")[2]
    if activation not in ("Identity", "Tanh", "ReLU", "GELU", "Sigmoid") or not file.is_file():
        raise checkpoint.error(f"needs a usual activation and a {WEIGHTS} in its module {path}")
    linear = nn.Linear(settings["in_features"], settings["out_features"], settings["bias"])
    linear.load_state_dict({k.removeprefix("linear."): v for k, v in load_file(file).items()})
    return nn.Sequential(linear, getattr(nn, activation)())


def load_tower(checkpoint: Checkpoint, modality: Modality) -> Tower:
    """Read the weights onto the CPU. No code from the model's folder is run."""
    with explaining(checkpoint, "cannot be loaded"), _quietly(), torch.random.fork_rng([]):
        try:
            return (ImageTower if modality == "image" else TextTower)(checkpoint).eval()
        except ValueError as error:
            if "trust_remote_code" not in str(error):
                raise
            raise checkpoint.error("needs code of its own, which dmharness never runs") from None


@contextmanager
def explaining(checkpoint: Checkpoint, what: str) -> Iterator[None]:
    """Report a library's failure as this backbone's."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        raise checkpoint.error(f"{what}: {describe_failure(error)}") from error


@contextmanager
def _quietly() -> Iterator[None]:
    """transformers would list the weights of each head that a backbone does not use."""
    import transformers

    logging: Any = transformers.logging
    with ExitStack() as stack:
        stack.callback(logging.set_verbosity, logging.get_verbosity())
        logging.set_verbosity_error()
        if logging.is_progress_bar_enabled():
            logging.disable_progress_bar()
            stack.callback(logging.enable_progress_bar)
        yield
