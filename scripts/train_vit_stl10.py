"""Trains a Vision Transformer on STL-10, from scratch or from timm's weights. Takes every flag of `jaxvision train`.

python scripts/train_vit_stl10.py --sanity-check
python scripts/train_vit_stl10.py
python scripts/train_vit_stl10.py --recipe vit-stl10-finetune
"""

import jaxvision as jv
from jaxvision.cli.train import script

if __name__ == "__main__":
    with script("vit-stl10") as config:
        result = jv.train(config)
        print(result)
        print(f"To see where it looks: jaxvision explain {result.folder} IMAGE")
