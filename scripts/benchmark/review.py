"""How well `jaxvision review` finds labels that were swapped on purpose."""

import numpy as np
import tyro

import jaxvision as jv
from scripts.markdown import header, line


def main(weights: str, data: str, /, share: float = 0.05, seeds: int = 3) -> None:
    """Gives a share of the training images another class at random, and prints how many of them are listed first.

    Args:
        weights: the model whose features are used.
        data: a data set, of which only the training images are read.
        share: of the labels to swap.
        seeds: how many draws.
    """
    classifier, dataset = jv.load(weights), jv.open_dataset(data, val_fraction=0)
    train, classes = dataset.split("train"), len(dataset.class_names)
    images, count = np.asarray(train.images(classifier.require_preprocess())), round(share * len(train))
    print(header(["Seed", "Swapped", "In the first 10", "In the first as many", "In all suspects", "Suspects"]))
    for seed in range(seeds):
        random, labels = np.random.default_rng(seed), train.labels.copy()
        swapped = random.choice(len(labels), count, replace=False)
        labels[swapped] = (labels[swapped] + random.integers(1, classes, count)) % classes
        hits = np.isin(jv.review(classifier, (images, labels)).pictures.rows, swapped)
        print(line([str(n) for n in (seed, count, hits[:10].sum(), hits[:count].sum(), hits.sum(), len(hits))]))


if __name__ == "__main__":
    tyro.cli(main)
