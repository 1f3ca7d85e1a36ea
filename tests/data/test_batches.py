import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxvision.data.batches import evaluation_batches, example_order, steps_per_epoch, stream_batches, take_batch
from jaxvision.errors import InputError

IMAGES = np.arange(50, dtype=np.uint8).reshape(50, 1, 1, 1) + np.zeros((1, 2, 2, 3), np.uint8)
LABELS = np.arange(50, dtype=np.int32)


@settings(max_examples=100)
@given(st.integers(1, 3000) | st.sampled_from([1, 2, 3, 1023, 1024, 1025]), st.integers(-5, 2**40), st.integers(0, 99))
def test_an_epoch_is_a_permutation(examples, seed, epoch):
    assert sorted(example_order(seed, epoch, examples, examples)) == list(range(examples))


def test_the_batches_of_an_epoch_share_no_example_and_the_leftovers_change():
    assert steps_per_epoch(50, 8) == 6
    epochs = [{i for step in range(6) for i in example_order(0, 6 * e + step, 50, 8)} for e in range(3)]
    assert [len(seen) for seen in epochs] == [48] * 3
    assert len(set().union(*epochs)) == 50
    assert sorted(example_order(0, 7, 3, 6)) == [0, 0, 1, 1, 2, 2]


@pytest.mark.parametrize("examples", [5, 1024, 1025, 2047, 55_000])
def test_the_shuffle_looks_random(examples):
    """Neighbours land anywhere, and independently: their chi-square is near its degrees of freedom."""
    bins = 5
    pairs = np.array([example_order(seed, 0, examples, 2) for seed in range(2000)]) * bins // examples
    counts = np.bincount(pairs @ [bins, 1], minlength=bins**2)
    counts = counts[counts > 0] if examples == bins else counts
    assert len(counts) >= 20 and ((counts - counts.mean()) ** 2 / counts.mean()).sum() < 55


def test_data_sorted_by_class_gives_batches_as_mixed_as_a_true_shuffle():
    for period in (5500, 1):  # sorted by class, and classes in rotation
        classes = example_order(0, 0, 55_000, 55_000)[:54_912].reshape(-1, 128) // period % 10
        counts = (classes[..., None] == np.arange(10)).sum(1)
        assert counts.var() == pytest.approx(128 * 0.1 * 0.9, rel=0.1)


def test_resident_streamed_resumed_and_sharded_batches_are_the_same():
    take = jax.jit(take_batch, static_argnums=4)
    resident = [take(IMAGES, LABELS, 3, step, 8) for step in range(4, 14)]
    options = {"seed": 3, "batch_size": 8, "start": 4, "stop": 14}
    whole = stream_batches(IMAGES, LABELS, **options)
    shards = [stream_batches(IMAGES, LABELS, **options, process_index=i, process_count=2) for i in range(2)]
    for (images, labels), streamed, first, second in zip(resident, whole, *shards, strict=True):
        np.testing.assert_array_equal(images, IMAGES[labels])
        np.testing.assert_array_equal(streamed[0], images)
        np.testing.assert_array_equal(np.concatenate([first[1], second[1]]), labels)
    with pytest.raises(InputError, match="does not divide"):
        next(stream_batches(IMAGES, LABELS, **options, process_count=3))


@pytest.mark.parametrize("batch_size", [1, 7, 50, 64])
def test_evaluation_counts_every_example_once_in_batches_of_one_shape(batch_size):
    batches = list(evaluation_batches(IMAGES, LABELS, batch_size))
    assert {images.shape for images, _, _ in batches} == {(batch_size, 2, 2, 3)}
    assert np.concatenate([labels[mask] for _, labels, mask in batches]).tolist() == LABELS.tolist()
