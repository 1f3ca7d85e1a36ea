"""Fine-tunes VGG16's ImageNet weights on your own images. Takes every flag of `jaxvision train`.

python scripts/train_vgg16_finetune.py --data FOLDER
python scripts/train_vgg16_finetune.py --data FOLDER --freeze body --no-augment
"""

import jaxvision as jv
from jaxvision.cli.train import script

if __name__ == "__main__":
    with script("vgg16-finetune") as config:
        result = jv.train(config)
        print(result)
        for row in result.scores["classes"] if result.scores else ():
            print(f"{row['recall']:7.1%} of {row['examples']:5} {row['label']!r}")
