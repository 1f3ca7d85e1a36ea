"""What timm, transformers and torchvision do alike for every family. The rest is in `families`."""
