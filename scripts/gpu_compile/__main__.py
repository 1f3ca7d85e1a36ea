"""Takes each family's programs through XLA's whole GPU pipeline, with no card. Run it by `make gpu-compile`.

It shows that they compile and what they consist of, not how fast they are or that their results are right. Kernels
are not tuned, so cuDNN's scratch memory is not counted, and cuDNN's attention is replaced by an opaque call.
"""

import os
import sys
import time
import traceback
from itertools import product
from pathlib import Path
from typing import Literal

import tyro

from scripts.markdown import header, line

HEADER = ["Card", "Model", "Program", "Precision", "Batch", "Compile s", "Peak MB", "Kernels", "Library calls"]
HEADER += ["Transposes", "Transposed MB"]


def main(
    models: tuple[str, ...] = ("lenet5", "alexnet", "vgg16", "vit_ti16", "resnet18"),
    cards: tuple[Literal["h100", "a100", "t4"], ...] = ("h100", "a100", "t4"),
    dtypes: tuple[Literal["bfloat16", "float32"], ...] = ("bfloat16", "float32"),
    batch: int = 128,
    dump: Path | None = None,
) -> None:
    """Prints a Markdown table row by row. The exit status is 1 if a program does not compile.

    Args:
        models: which models to compile.
        cards: which cards to compile for.
        dtypes: the precisions of training.
        batch: the batch of training.
        dump: a folder in which to keep each optimised program as text.
    """
    os.environ["JAX_PLATFORMS"] = "cpu"  # before JAX starts
    os.environ["XLA_FLAGS"] = f"--xla_gpu_mock_custom_calls {os.environ.get('XLA_FLAGS', '')}"
    from scripts.gpu_compile.cards import CARDS
    from scripts.gpu_compile.kernels import count_kernels
    from scripts.gpu_compile.programs import lower_all

    print(header(HEADER), flush=True)
    failed = False
    for card, model in product(cards, models):
        try:
            for work, dtype, size, lowered in lower_all(model, CARDS[card].device(), dtypes, batch):
                start = time.perf_counter()
                program = lowered.compile()
                seconds, text, use = time.perf_counter() - start, program.as_text(), program.memory_analysis()
                peak = use.argument_size_in_bytes + use.output_size_in_bytes - use.alias_size_in_bytes
                *counts, moved = count_kernels(text)
                figures = size, seconds, (peak + use.temp_size_in_bytes) / 1e6, *counts, moved / 1e6
                print(line([card.upper(), model, work, dtype, *(f"{x:,.0f}" for x in figures)]), flush=True)
                if dump:
                    dump.mkdir(parents=True, exist_ok=True)
                    (dump / f"{card}-{model}-{work}-{dtype}.hlo").write_text(text)
        except Exception:
            print(f"{model} failed for the {card.upper()}:\n{traceback.format_exc()}", file=sys.stderr)
            failed = True
    sys.exit(failed)


if __name__ == "__main__":
    tyro.cli(main)
