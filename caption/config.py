"""Every setting, in frozen dataclasses that check themselves. Each field is also a command-line flag."""

import math
from collections.abc import Collection, Mapping
from dataclasses import Field, dataclass, field, fields, replace
from typing import Any, Self

from caption.errors import CaptionError, unknown
from caption.limits import MAX_BEAM, MAX_WORDS

MODES = ("argmax", "sample", "expectation")


def setting(default: Any, doc: str, low: float = 0, high: float = math.inf, of: tuple[str, ...] = ()) -> Any:
    return field(default=default, metadata={"doc": doc, "low": low, "high": high, "choices": of})


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def chosen(what: str, value: Any, choices: Collection[str]) -> str:
    """The choice that a value names, whatever its letter case or the spaces around it."""
    name = str(value).strip().lower()
    if name not in choices:
        raise unknown(what, value, choices)
    return name


def _checked(spec: Field, value: Any) -> Any:
    kind: type = type(spec.default)
    meta = spec.metadata
    if kind is float and type(value) is int:
        value = float(value)
    if kind is int and type(value) is float and value.is_integer():
        value = int(value)
    if type(value) is not kind:
        wanted = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}[kind]
        raise CaptionError(f"{flag(spec.name)} must be {wanted}, not {value!r}.")
    if isinstance(value, float) and not math.isfinite(value):
        raise CaptionError(f"{flag(spec.name)} must be a finite number, not {value}.")
    if kind in (int, float) and not meta["low"] <= value <= meta["high"]:
        limit = f" and at most {meta['high']}" if meta["high"] < math.inf else ""
        raise CaptionError(f"{flag(spec.name)} must be at least {meta['low']}{limit}, not {value}.")
    return chosen(flag(spec.name), value, meta["choices"]) if meta["choices"] else value


@dataclass(frozen=True, kw_only=True)
class Group:
    def __post_init__(self) -> None:
        for spec in fields(self):
            object.__setattr__(self, spec.name, _checked(spec, getattr(self, spec.name)))

    @classmethod
    def names(cls) -> list[str]:
        return [spec.name for spec in fields(cls)]

    def updated(self, changes: Mapping[str, Any]) -> Self:
        for name in changes:
            if name not in self.names():
                raise unknown("setting", name, self.names())
        return replace(self, **changes)


@dataclass(frozen=True, kw_only=True)
class EncoderSettings(Group):
    """encoder"""

    encoder: str = setting("resnet50.a1_in1k", "a timm model, a Hugging Face OWNER/NAME, or small-cnn")
    stage: int = setting(-1, "which feature map to take; negative counts from the last", low=-100)
    image_size: int = setting(224, "side of the square that the encoder sees", 8, 4096)
    fit: str = setting(
        "squash", "keep the whole image, or its centre as the paper does", of=("squash", "crop")
    )
    grid: int = setting(0, "pool the feature map down to this many cells a side; 0 leaves it")
    pretrained: bool = setting(True, "fetch the encoder's weights; otherwise they start random")
    encoder_precision: str = setting("float32", "auto uses bfloat16 where it is fast", of=("float32", "auto"))


@dataclass(frozen=True, kw_only=True)
class DecoderSettings(Group):
    """decoder and attention"""

    decoder: str = setting("bahdanau", "attend before the LSTM update (bahdanau) or after it (luong)")
    score: str = setting("concat", "concat, dot, general, or a registered score")
    window: str = setting("global", "global, local-m, local-p, or a registered window")
    readout: str = setting("soft", "soft, hard, glimpse or none")
    embedding_size: int = setting(256, "width of a word's embedding", 1, 65536)
    hidden_size: int = setting(512, "width of the LSTM", 1, 65536)
    attention_size: int = setting(256, "width inside the concat score", 1, 65536)
    annotation_size: int = setting(256, "project annotations to this width; 0 leaves them raw", 0, 65536)
    gate: bool = setting(True, "scale the context by the paper's gate (bahdanau)")
    input_feeding: bool = setting(True, "feed the attentional vector to the next step (luong)")
    radius: int = setting(2, "a local window reaches this many cells from its centre", 1)
    scan_words: int = setting(12, "local-m crosses the grid in this many words", 2)
    glimpse_scales: int = setting(3, "patches in a glimpse, each twice as wide as the last", 1, 8)
    glimpse_size: float = setting(1.5, "side of the smallest patch, in cells", 0.1)
    glimpse_bins: int = setting(1, "each patch is pooled to this many bins a side", 1, 16)
    glimpse_std: float = setting(0.2, "deviation of the glimpse policy; the image spans -1 to 1", 0.001)


@dataclass(frozen=True, kw_only=True)
class TextSettings(Group):
    """text"""

    tokeniser: str = setting("auto", "how captions are split", of=("auto", "word", "character", "space"))
    min_count: int = setting(5, "a word must occur this often in the training captions", 1)
    max_vocabulary: int = setting(10_000, "keep at most this many words", 1)
    max_words: int = setting(50, "train on at most this many words of a caption", 1, MAX_WORDS)
    word_vectors: str = setting("", "a GloVe or word2vec text file to start the embeddings from")


@dataclass(frozen=True, kw_only=True)
class ObjectiveSettings(Group):
    """objective"""

    dropout: float = setting(0.35, "on the projected annotations and in the output layers", 0, 0.99)
    label_smoothing: float = setting(0.1, "share of each target spread over the vocabulary", 0, 1)
    coverage: float = setting(0.0, "weight of the doubly stochastic penalty")
    scheduled_sampling: float = setting(0.0, "final chance of feeding the model its own word", 0, 1)
    estimator: str = setting("reinforce", "gradient of a hard choice", of=("reinforce", "gumbel"))
    reward: str = setting("caption", "the log-likelihood that pays a choice", of=("caption", "to-go", "word"))
    control: str = setting(
        "none", "taken from the reward before the baseline", of=("none", "expectation", "leave-one-out")
    )
    baseline: str = setting("moving-average", "REINFORCE's baseline", of=("moving-average", "learned"))
    samples: int = setting(1, "location paths drawn for each caption", 1, 1000)
    reward_weight: float = setting(0.1, "lambda_r, the weight of the REINFORCE term")
    entropy_weight: float = setting(0.002, "lambda_e, the weight of the entropy bonus")
    expectation: float = setting(0.5, "chance that an image is read by expectation, not by sampling", 0, 1)
    anneal: bool = setting(False, "let --expectation and --entropy-weight fall linearly to zero")


@dataclass(frozen=True, kw_only=True)
class TrainingSettings(Group):
    """training"""

    epochs: int = setting(6, "passes over the training images")
    batch_size: int = setting(24, "images a step over all processes, each with all its captions", 1)
    limit: int = setting(0, "take the first N images of each split; 0 takes all")
    seed: int = setting(0, "of the weights, the order and every draw", 0, 2**32 - 1)
    optimiser: str = setting("adamw", "the update rule", of=("adamw", "rmsprop"))
    learning_rate: float = setting(2e-3, "the peak of the schedule")
    schedule: str = setting("cosine", "of the learning rate", of=("cosine", "linear", "constant"))
    warmup: float = setting(0.05, "share of the steps over which the learning rate rises", 0, 1)
    weight_decay: float = setting(0.1, "on matrices only")
    clip: float = setting(10.0, "largest norm of the gradient; 0 does not clip")
    average: float = setting(0.995, "keep a moving average of the weights with this decay; 0 does not", 0, 1)
    patience: int = setting(5, "stop after this many epochs without a better score; 0 never stops")
    select: str = setting("cider", "the validation score that picks the best epoch", of=("cider", "bleu4"))
    finetune: int = setting(0, "train this many of the encoder's last stages")
    encoder_learning_rate: float = setting(1e-4, "the peak for the encoder")
    augment: bool = setting(True, "crop and relight images at random while the encoder is trained")
    scst_epochs: int = setting(0, "epochs of self-critical training on CIDEr-D, after the others")
    scst_learning_rate: float = setting(1e-4, "the peak in the self-critical phase")
    scst_samples: int = setting(5, "captions sampled for each image in that phase", 2, MAX_BEAM)
    scst_temperature: float = setting(0.5, "of the policy that is sampled and trained in that phase", 0.01)
    precision: str = setting("auto", "auto uses bfloat16 where it is fast", of=("auto", "float32"))
    tuned: bool = setting(True, "use the tuned path; otherwise plain autograd on padded batches")
    compile: bool = setting(False, "fuse the time loop's kernels with torch.compile, for long GPU runs")
    monitor: bool = setting(True, "write TensorBoard events and curves.png after each epoch")
    skip_bad_images: bool = setting(False, "leave out images that cannot be read, instead of stopping")
    checkpoint_minutes: float = setting(5.0, "save within an epoch this often")


@dataclass(frozen=True, kw_only=True)
class SearchSettings(Group):
    """search"""

    beam: int = setting(3, "beam width; 1 is greedy", 1, MAX_BEAM)
    length_penalty: float = setting(0.7, "rank captions by log-probability / length ** this", -10, 10)
    max_length: int = setting(40, "most steps of a search, the end token included", 1, MAX_WORDS)
    no_repeat: int = setting(0, "never repeat an n-gram of this length; 0 allows all")
    mode: str = setting("argmax", "how hard attention and glimpses choose where to look", of=MODES)
    temperature: float = setting(0.0, "sample words at this temperature instead of searching")
    top_p: float = setting(1.0, "sample among the likeliest words that hold this much probability", 1e-6, 1)


@dataclass(frozen=True, kw_only=True)
class Settings(
    SearchSettings, TrainingSettings, ObjectiveSettings, TextSettings, DecoderSettings, EncoderSettings
):
    """All the settings of a run. The defaults are the preset `soft`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.control == "leave-one-out" and self.samples < 2:
            raise CaptionError("--control leave-one-out needs --samples 2 or more.")
        if self.epochs + self.scst_epochs == 0:
            raise CaptionError("There is nothing to train: give --epochs or --scst-epochs of at least 1.")


GROUPS = (EncoderSettings, DecoderSettings, TextSettings, ObjectiveSettings, TrainingSettings, SearchSettings)
