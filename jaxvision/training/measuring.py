"""How fast this machine is, and the plan that follows from that for a user who names no model."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxvision import backend
from jaxvision.convert.readers.hub import prefetch
from jaxvision.data.dataset import Dataset
from jaxvision.data.preprocess import Preprocess
from jaxvision.errors import InputError
from jaxvision.training import backbones
from jaxvision.training.backbones import Machine
from jaxvision.training.config import TrainConfig
from jaxvision.training.defaults import Images
from jaxvision.training.devices import gather, leads

log = logging.getLogger(__name__)


@dataclass
class Clock:
    """The seconds that a run has taken, downloads aside."""

    started: float = field(default_factory=time.monotonic)  # on `time.monotonic`

    @property
    def seconds(self) -> float:
        return agreed(time.monotonic() - self.started)

    def download(self, weights: str) -> None:
        self.started += seconds_of(partial(prefetch, weights))


def seconds_of(work: Callable[[], Any]) -> float:
    start = time.monotonic()
    jax.block_until_ready(work())
    return time.monotonic() - start


def agreed(seconds: float) -> float:
    """The slowest host's figure, so that all make the same plan."""
    return float(gather(int(np.float32(seconds).view(np.int32))).view(np.float32).max())


def with_backbone(config: TrainConfig, data: Dataset, images: Images, clock: Clock) -> TrainConfig:
    """`config`, with what it leaves open chosen for a pretrained backbone."""
    if not (train := data.split("train")).peek(8, id):
        train.images(Preprocess(8, (0,), (1,)))  # names the broken ones before anything is downloaded
    machine = _measure(data, clock)
    choice = backbones.choose(config, images, sum(map(len, data.splits.values())) - images.count, machine)
    try:
        clock.download(choice.backbone.weights)
    except InputError as error:
        raise InputError(
            f"These images are best learnt from the pretrained weights {choice.backbone.weights}. {error} "
            "That folder goes after --weights. To train without pretrained weights, pass --model resnet18."
        ) from error
    if leads():
        log.info("%s", choice)
    return config.over(backbones.settings(choice, machine, bool(config.time)))


def _measure(data: Dataset, clock: Clock) -> Machine:
    rate, sixteen = (_matrix_rate(dtype) for dtype in ("float32", "bfloat16"))
    train, count = data.split("train"), sum(map(len, data.splits.values()))
    decoding = seconds_of(lambda: train.peek(16, lambda image: image.resize((224, 224)).size)) / min(16, len(train))
    share, compiling, tuning = backend.run_costs()
    machine = Machine(
        share * rate, share * rate, "float32", clock.seconds + agreed(count * decoding) + compiling, tuning
    )
    if backend.training_dtype() == "float32" and (backend.platform() != "cpu" or sixteen < 1.5 * rate):
        return machine
    return replace(machine, training_rate=0.6 * share * sixteen, training_dtype="bfloat16")


def _matrix_rate(dtype: Any) -> float:
    """FLOP/s of a large product, at its best."""
    n = 1024 if backend.platform() == "cpu" else 8192
    a = jax.device_put(np.ones((n, n), jnp.dtype(dtype)))
    product = jax.jit(partial(jnp.matmul, precision=backend.PRECISION, preferred_element_type=jnp.float32))
    return 2 * n**3 / agreed(min(seconds_of(partial(product, a, a)) for _ in range(20)))
