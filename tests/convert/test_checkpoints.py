"""The reader against files that `torch.save` wrote, with `torch.load` as the oracle."""

import argparse
import collections
import io
import os
import pickle
import tarfile
import zipfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxvision as jv
from jaxvision.convert.readers.checkpoints import read_checkpoint
from jaxvision.convert.state_dicts import to_variables
from jaxvision.store.tensors import write_safetensors
from tests.convert.samples import identical, narrow, random_state

torch = pytest.importorskip("torch")
MODEL = narrow("resnet50")


def tensors(prefix="", seed=0):
    return {prefix + key: torch.from_numpy(value) for key, value in random_state(MODEL, seed).items()}


def saved(content, **options):
    torch.save(content, file := io.BytesIO(), **options)
    return file.getvalue()


@pytest.fixture
def load(tmp_path):
    def load(content, **options):
        path = tmp_path / "my modèle.pth"
        path.write_bytes(content if isinstance(content, bytes) else saved(content))
        return jv.load(path, model="resnet50", depths=MODEL.depths, width=MODEL.width, **options)

    return load


def holds(classifier, seed=0):
    return identical(classifier.variables, to_variables(MODEL, random_state(MODEL, seed)))


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_views_and_dtypes_read_as_torch_reads_them(tmp_path, zipped, protocol):
    base = torch.randn(4, 6, 5, 3)
    tagged = torch.randn(3)
    tagged.note = "an attribute"
    state = {
        "conv.weight": base.contiguous(memory_format=torch.channels_last),
        "slice": base[1:, ::2, 2],
        "transposed": base[2, 3].T,
        "parameter": torch.nn.Parameter(base[0]),
        "tagged": tagged,
        "scalar": torch.tensor(7),
        "empty": torch.zeros(0, 3),
        **{str(dtype): base.to(dtype) for dtype in (torch.half, torch.bfloat16, torch.double, torch.bool, torch.int8)},
    }
    torch.save(state, path := tmp_path / "a.pt", pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
    ours, theirs = read_checkpoint(path)[0], torch.load(path, weights_only=False)
    assert list(ours) == list(theirs)
    for key, tensor in theirs.items():
        assert f"torch.{ours[key].dtype}" == str(tensor.dtype)
        np.testing.assert_array_equal(ours[key].astype(np.float64), tensor.detach().double().numpy(), strict=True)


class Reduced:
    def __init__(self, *recipe):
        self.recipe = recipe

    def __reduce__(self):
        return self.recipe


@pytest.mark.filterwarnings("ignore:TypedStorage")
def test_the_earliest_pickles_of_tensors_read_as_torch_reads_them(tmp_path):
    view = torch.randn(3, 2, 2, 2)[1:]
    where = view.storage(), view.storage_offset(), view.shape, view.stride()
    state = {
        "conv.weight": Reduced(torch.Tensor, (), where),
        "rebuilt": Reduced(torch._utils._rebuild_tensor, where),
        "variable": Reduced(torch.nn.Parameter, (), (view, None, None, True, False)),
        "parameter": Reduced(torch.nn.Parameter, (view, True)),
    }
    torch.save(state, path := tmp_path / "2017.pth", _use_new_zipfile_serialization=False)
    theirs = {key: value.detach().numpy() for key, value in torch.load(path, weights_only=False).items()}
    assert identical(read_checkpoint(path)[0], theirs)


class Settings(dict):
    pass


@pytest.mark.parametrize(
    ("wrap", "told"),
    [
        (lambda: tensors("module._orig_mod."), ""),
        (lambda: {"model": tensors(), "args": argparse.Namespace(lr=0.1), "best": np.float64(1)}, "weights in model"),
        (lambda: {"net": tensors(), "a": Settings(x=np.arange(3)), "b": collections.deque([{1}])}, "weights in net"),
        (lambda: {"model": tensors(), "optimizer": {"state": {0: {"exp_avg": torch.ones(1)}}}}, "Skipped optimizer"),
        (lambda: {"state_dict": tensors("model.module.") | {"criterion.weight": torch.ones(5)}}, "criterion.weight"),
        (lambda: tensors("module.") | {"n_averaged": torch.tensor(3)}, "Skipped n_averaged"),
        (lambda: {"state_dict": tensors(seed=1), "state_dict_ema": tensors()}, "state_dict_ema. Skipped state_dict."),
        (lambda: {"state_dict": tensors("net.", 1) | tensors("net_ema.module.")}, "Skipped state_dict.net."),
        (lambda: [tensors(), 3], "weights in 0"),
        (lambda: {key.replace("fc.", "fc.1."): value for key, value in tensors().items()}, "Took fc.1 as the head"),
        (lambda: {k.replace("body.fc", "head"): v for k, v in tensors("body.").items()}, "Took head as the head"),
    ],
)
def test_the_model_is_found_and_the_user_told(load, caplog, wrap, told):
    assert holds(load(wrap()))
    assert told in caplog.text


def test_two_models_need_a_choice(load):
    for both in ({"student": tensors(), "teacher": tensors(seed=1)}, tensors("student.") | tensors("teacher.", 1)):
        with pytest.raises(jv.InputError, match=r"student.*teacher.*--subtree"):
            load(both)
        assert holds(load(both, subtree="teacher"), seed=1)
    with pytest.raises(jv.InputError, match="no tensors under 'pupil'"):
        load(both, subtree="pupil")


@pytest.mark.parametrize("extra", ["neck.weight", "normalize.mean"])
def test_layers_beside_the_model_are_not_dropped(load, extra):
    with pytest.raises(jv.InputError, match=f"no place for {extra}"):
        load(tensors("body.") | {extra: torch.ones(5, 5)})


@pytest.mark.parametrize("zipped", [True, False])
def test_a_whole_pickled_module_is_read_as_its_state_dict(load, zipped):
    module = jv.to_torch(load(tensors()))
    assert holds(load(saved({"model": module}, _use_new_zipfile_serialization=zipped)))


@pytest.mark.parametrize("dtype", [torch.half, torch.bfloat16])
@pytest.mark.parametrize("container", ["torch", "safetensors"])
def test_half_precision_is_widened(load, dtype, container):
    from safetensors.torch import save

    half = {key: value.to(dtype) for key, value in tensors().items()}
    expected = to_variables(MODEL, {key: value.float().numpy() for key, value in half.items()})
    assert identical(load(half if container == "torch" else save(half)).variables, expected)


def test_a_file_saved_without_checksums_loads(load):
    torch.serialization.set_crc32_options(False)
    try:
        assert holds(load(tensors()))
    finally:
        torch.serialization.set_crc32_options(True)


def test_pickled_code_never_runs(load, tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    assert holds(load({"model": tensors(), "hook": MakesFolder()}))
    assert not (tmp_path / "ran").exists()


def tar():
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as archive:
        archive.addfile(tarfile.TarInfo("storages"))
    return file.getvalue()


def archive(name, content):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as zipped:
        zipped.writestr(name, content)
    return file.getvalue()


def flipped_bit():
    content = bytearray(saved(tensors()))
    content[content.index(tensors()["fc.weight"].numpy().tobytes())] ^= 1
    return bytes(content)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (lambda: b"", "empty"),
        (lambda: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (lambda: b"\n<!DOCTYPE html><html>", "web page"),
        (lambda: b"\xff\xd8\xff\xe0 a photograph", "not a checkpoint"),
        (tar, "save its state dict anew"),
        (lambda: saved(tensors())[:9000], "cut short"),
        (lambda: saved(tensors(), _use_new_zipfile_serialization=False)[:-9], "cut short"),
        (flipped_bit, "damaged"),
        (lambda: pickle.dumps({"a": 1}), "not a checkpoint"),
        (lambda: archive("notes.txt", "hello"), "not a checkpoint"),
        (lambda: archive("a/data.pkl", bytes(30 << 20)), "times its size"),
        (lambda: archive("a/data.pkl", b"\x80\x02Nr\xff\xff\xff\x7f."), "damaged"),  # claims 2**31 objects
        (lambda: archive("a/data.pkl", b"\x80\x02})" + b"\x85" * 10**6 + b"Ns."), "nested"),  # as a key
        (lambda: archive("a/data.pkl", b"\x80\x02})" + b"q\x00h\x00\x86" * 60 + b"Ns."), "nested"),  # of 2**60 items
        (lambda: archive("a/data.pkl", b"\x80\x02" + b"]" * 10**5 + b"a" * (10**5 - 1) + b"."), "no weights"),
        (lambda: {"conv.weight": torch.zeros(1).expand(999, 999, 999, 9)}, "times its size"),
        (lambda: {"epoch": 3}, "no weights"),
        (lambda: {"embedding.weight": torch.ones(4, 4)}, "not the weights of a LeNet"),
        (lambda: tensors() | {"fc.weight": torch.ones(5, 128).to_sparse()}, "sparse"),
        (lambda: tensors() | {"fc.weight": torch.ones(5, 128, dtype=torch.int8)}, "not floats"),
        (lambda: tensors() | {"layer2.1.conv2.weight": torch.ones(8, 4, 3, 3)}, r"layer2.1.conv2.weight has shape"),
    ],
)
def test_a_foreign_or_damaged_file_is_named_with_its_cause(load, content, cause):
    with pytest.raises(jv.InputError, match=f"my modèle.pth: .*{cause}") as caught:
        load(content())
    assert "weights_only" not in str(caught.value)


@pytest.mark.parametrize("kind", ["zip", "old", "safetensors"])
@settings(max_examples=150)
@given(edits=st.lists(st.tuples(st.integers(0, 9999), st.integers(0, 255)), min_size=1, max_size=3))
def test_any_corruption_gives_tensors_or_a_clear_error(tmp_path_factory, kind, edits):
    path = tmp_path_factory.getbasetemp() / "fuzzed.pt"
    state = {"conv.weight": torch.ones(2, 1, 2, 2), "conv.bias": torch.ones(2)}
    if kind == "safetensors":
        write_safetensors(path, {key: value.numpy() for key, value in state.items()})
    else:
        torch.serialization.set_crc32_options(False)  # or the checksum would shield the pickle from every edit
        torch.save({"model": state}, path, _use_new_zipfile_serialization=kind == "zip")
        torch.serialization.set_crc32_options(True)
    content = bytearray(path.read_bytes())
    for position, byte in edits:
        content[position % len(content)] = byte
    path.write_bytes(content)
    try:
        result = read_checkpoint(path)[0]
    except jv.InputError:
        return
    assert all(isinstance(value, np.ndarray) and value.nbytes < 1 << 27 for value in result.values())
