"""Trains AlexNet on MNIST, enlarged to 227 pixels on the device. Takes every flag of `jaxvision train`.

python scripts/train_alexnet_mnist.py
python scripts/train_alexnet_mnist.py --data FOLDER --max-steps 100 --limit 6400 500
"""

import jaxvision as jv
from jaxvision.cli.train import script

if __name__ == "__main__":
    with script("alexnet-mnist") as config:
        result = jv.train(config)
        print(result)
        if config.plots and result.scores:
            print(f"Predictions, with the mistakes marked: {result.folder / 'plots' / 'predictions.png'}")
