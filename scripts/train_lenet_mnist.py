"""Trains LeNet-5 on MNIST, and names the digit that it misses most. Takes every flag of `jaxvision train`.

python scripts/train_lenet_mnist.py
python scripts/train_lenet_mnist.py --data FOLDER --option activation=tanh --option pool=max
"""

import jaxvision as jv
from jaxvision.cli.train import script

if __name__ == "__main__":
    with script("lenet-mnist") as config:
        result = jv.train(config)
        print(result)
        if result.scores:
            hardest = min(result.scores["classes"], key=lambda row: row["recall"])
            print(f"The hardest class is {hardest['label']!r}: {hardest['recall']:.2%} of it is recognised.")
