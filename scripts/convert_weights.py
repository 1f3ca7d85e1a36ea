"""Converts weights between PyTorch and JAX. It takes the arguments of `jaxvision convert`.

python scripts/convert_weights.py timm/vgg16.tv_in1k vgg16
python scripts/convert_weights.py vgg16 vgg16.pt --to torch
python scripts/convert_weights.py lenet.pt lenet --module my_lenet.py:LeNet
"""

import sys

from jaxvision.cli.main import main

if __name__ == "__main__":
    main(["convert", *sys.argv[1:]])
