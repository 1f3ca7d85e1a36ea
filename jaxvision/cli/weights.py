"""The flags of every command that takes weights."""

import json
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any, Literal

import tyro

from jaxvision.errors import InputError
from jaxvision.files import expanded

if TYPE_CHECKING:
    from jaxvision.classifier import Classifier
    from jaxvision.convert.request import NewHead

OPTIONS = ("num_classes", "in_channels", "image_size", "num_heads", "eps", "pool", "activation", "attention_scaling")


@dataclass(kw_only=True)
class SourceFlags:
    """What a source of weights may not reveal, and what to change on loading."""

    model: Annotated[str | None, tyro.conf.arg(metavar="NAME")] = None
    """The model that the weights belong to. A file without a config needs this or --module."""
    num_classes: int | None = None
    """convert: another count than the weights' gives a new, untrained head."""
    in_channels: int | None = None
    """1 or 3. The first convolution is adapted."""
    image_size: int | None = None
    """A ViT's position embeddings are resampled to fit."""
    num_heads: int | None = None
    """ViT: the number of attention heads."""
    eps: float | None = None
    """ViT, ConvNeXt and MobileNet: the norms' epsilon."""
    pool: Literal["cls", "mean", "cls+mean", "avg", "max"] | None = None
    """ViT: cls, mean or cls+mean. LeNet: avg or max."""
    activation: Literal["relu", "tanh"] | None = None
    """LeNet's activation."""
    attention_scaling: Literal["standard", "after_softmax", "width", "none"] | None = None
    """ViT: how the source scaled its attention. The difference is folded into the weights."""
    option: Annotated[tyro.conf.UseAppendAction[tuple[str, ...]], tyro.conf.arg(metavar="NAME=VALUE")] = ()
    """Any other model option, such as lrn=true."""
    class_names: Annotated[str | None, tyro.conf.arg(metavar="NAMES")] = None
    """In the order of the outputs: a,b,c, or a text file with one name a line, or "imagenet"."""
    preprocess: Literal["imagenet"] | None = None
    """ImageNet's mean and deviation, and a bilinear resize to 8/7 of the image size before a centre crop."""
    mean: tuple[float, ...] | None = None
    """Per channel, on a scale from 0 to 1."""
    std: tuple[float, ...] | None = None
    """Per channel, on a scale from 0 to 1."""
    resize: int | None = None
    """The shorter side before a centre crop. With --mean and --std alone, the whole image is resized to fit."""
    interpolation: Literal["nearest", "bilinear", "bicubic", "lanczos"] | None = None
    """The filter for resizing."""
    pad: int | None = None
    """A black border added after resizing, such as 2 for 28-pixel digits in a 32-pixel model."""
    subtree: Annotated[str | None, tyro.conf.arg(metavar="PREFIX")] = None
    """The part of a checkpoint to take, such as state_dict or state_dict_ema."""
    module: Annotated[str | None, tyro.conf.arg(metavar="FILE.py:CLASS")] = None
    """Your PyTorch class, or a function that builds it. FILE is run, and the result is checked against it."""
    module_args: Annotated[str, tyro.conf.arg(metavar="JSON")] = "{}"
    """Keyword arguments for --module, such as '{"num_classes": 10}'."""

    def options(self) -> dict[str, Any]:
        """The model options among the flags that were given."""
        given = {name: value for name in OPTIONS if (value := getattr(self, name)) is not None}
        return given | dict(map(parse_option, self.option))

    def load_from(self, source: str, **options: Any) -> "Classifier":
        """`jaxvision.load` with these flags. `options` are further keyword arguments for it."""
        from jaxvision.convert.loading import load

        given = self.options()
        if self.module:
            from jaxvision.convert.live.script import build_module

            given["module"] = build_module(self.module, self.module_args)
        given |= {"model": self.model, "subtree": self.subtree, "preprocess": self.preprocess}
        given["class_names"] = self._names()
        return self._with_preprocess(load(source, **given | options))

    def _names(self) -> str | list[str] | None:
        if self.class_names in (None, "imagenet"):
            return self.class_names
        if "," in self.class_names:
            return [name.strip() for name in self.class_names.split(",") if name.strip()]
        try:
            text = expanded(self.class_names).read_text("utf-8-sig")
        except UnicodeDecodeError as error:
            raise InputError(f"{self.class_names} is not UTF-8 text. Save it as UTF-8, one name a line.") from error
        return [line.strip() for line in text.strip().splitlines()]

    def _with_preprocess(self, classifier: "Classifier") -> "Classifier":
        from jaxvision.data.preprocess import Preprocess

        names = ("mean", "std", "resize", "interpolation", "pad")
        changes = {name: value for name in names if (value := getattr(self, name)) is not None}
        if not changes:
            return classifier
        for name in {"mean", "std"} & changes.keys():
            changes[name] *= classifier.model.in_channels if len(changes[name]) == 1 else 1
        if classifier.preprocess:
            crop: dict[str, Any] = {"crop": None} if "pad" in changes else {}
            return replace(classifier, preprocess=replace(classifier.preprocess, **changes, **crop))
        if not (self.mean and self.std):
            raise InputError("These weights bring no preprocessing to change. Pass both --mean and --std.")
        return replace(classifier, preprocess=Preprocess(classifier.model.image_size, **changes))


@dataclass(kw_only=True)
class WeightsFlags(SourceFlags):
    """A command's `Flags` inherit from this, and its own positional arguments follow W."""

    weights: Annotated[tyro.conf.Positional[str], tyro.conf.arg(metavar="W")]
    """A saved model, run folder, checkpoint file, Hugging Face id or torchvision:NAME."""

    def load(self, new_head: "NewHead" = "never") -> "Classifier":
        return self.load_from(self.weights, new_head=new_head)


@dataclass(kw_only=True)
class RunningFlags(WeightsFlags):
    """For a command that runs the model over many images."""

    dtype: Literal["float32", "bfloat16"] = "float32"
    """bfloat16 is quicker on chips that have it, and good to about two digits."""

    def load(self, new_head: "NewHead" = "never") -> "Classifier":
        return replace(super().load(new_head), dtype=self.dtype)


def parse_option(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise InputError(f"--option takes NAME=VALUE, such as lrn=true, not {text!r}.")
    try:
        return name.replace("-", "_"), json.loads(f"[{value}]" if "," in value and "[" not in value else value.lower())
    except ValueError:
        return name.replace("-", "_"), value
