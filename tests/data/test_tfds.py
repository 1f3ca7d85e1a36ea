"""The real TFDS machinery, in the real child process, against a server on the loopback interface."""

import hashlib
import io
import socket
import subprocess
import sys
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

from jaxvision.data.preprocess import Preprocess
from jaxvision.data.sources import open_dataset
from jaxvision.data.tfds.downloads import DOWNLOADS
from jaxvision.errors import InputError


@pytest.fixture(autouse=True)
def nowhere(tmp_path, monkeypatch):
    """A closed port. It is also the proxy for every other host, so that no request can leave the machine."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"http://127.0.0.1:{closed.getsockname()[1]}"
        for name, value in {"http_proxy": address, "https_proxy": address, "no_proxy": "127.0.0.1"}.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setenv("JAXVISION_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "theirs"))
        yield address


@pytest.fixture
def server():
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            data = self.server.files[self.path[1:]]
            self.server.requests += 1
            self.send_response(200)
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            self.wfile.write(self.server.damage(data))

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        running.requests, running.damage = 0, bytes
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        yield running
        running.shutdown()


@pytest.fixture
def publish(server, official, monkeypatch):
    """Serves a small data set in place of the official one, and returns its examples."""

    def publish(name, address=f"http://127.0.0.1:{server.server_port}"):
        splits, files = official(name)
        if "mnist" not in name:
            with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:gz") as archive:
                for path, data in files.items():
                    member = tarfile.TarInfo(path)
                    member.size = len(data)
                    archive.addfile(member, io.BytesIO(data))
            files = {f"{name}.tar.gz": buffer.getvalue()}
        server.files = files
        table = [(f"{address}/{path}", len(data), hashlib.sha256(data).hexdigest()) for path, data in files.items()]
        monkeypatch.setitem(DOWNLOADS, name, table)
        return splits

    return publish


def contents(images, labels):
    return sorted(zip(map(np.ndarray.tobytes, np.asarray(images)), np.asarray(labels).tolist(), strict=True))


def check(spec, splits):
    data = open_dataset(spec, val_fraction=0)
    assert list(data.splits) == list(splits)
    for name, (images, labels) in splits.items():
        preprocess = Preprocess(images.shape[1], (0,) * images.shape[3], (1,) * images.shape[3])
        assert contents(data.split(name).images(preprocess), data.split(name).labels) == contents(images, labels)
    return data


def test_the_addresses_and_checksums_are_those_of_tfds():
    package = Path(find_spec("tensorflow_datasets").origin).parent
    for name, files in DOWNLOADS.items():
        table = package / ("datasets/stl10/checksums.tsv" if name == "stl10" else f"url_checksums/{name}.txt")
        assert [line.split()[:3] for line in table.read_text().splitlines()] == [list(map(str, f)) for f in files]


def test_mnist_is_fetched_once_sliced_and_then_opened_without_tfds(publish, server, monkeypatch):
    splits = publish("mnist")
    whole = check("mnist", splits)
    sliced = open_dataset("mnist,train=train[:75%],val=train[15:]")
    assert [*sliced.split("train").digests, *sliced.split("val").digests] == list(whole.split("train").digests)
    assert len(sliced.split("val")) == 5 and not sliced.held_out
    with pytest.raises(InputError, match="overlap"):
        open_dataset("mnist,val=train[15:]")
    monkeypatch.delattr(subprocess, "run")
    check("mnist", splits)
    assert server.requests == 4


def test_a_cut_download_and_a_wrong_checksum_leave_nothing_in_the_way(publish, server):
    splits = publish("cifar10")
    server.damage = lambda data: data[: len(data) // 2]
    with pytest.raises(InputError, match="cut off"):
        open_dataset("cifar10")
    server.damage = lambda data: data[:-1] + b"!"
    with pytest.raises(InputError, match="wrong checksum"):
        open_dataset("cifar10")
    server.damage = bytes
    assert check("cifar10", splits).class_names[1] == "automobile"


def test_without_a_network_the_message_says_what_to_put_where(publish, server, nowhere, tmp_path):
    splits = publish("stl10", nowhere)
    with pytest.raises(InputError, match="does not answer") as error:
        open_dataset("stl10")
    assert f"{nowhere}/stl10.tar.gz" in str(error.value)
    (Path(str(error.value).rpartition("into ")[2]) / "stl10.tar.gz").write_bytes(server.files["stl10.tar.gz"])
    assert check("stl10", splits).class_names[7] == "monkey"
    assert not list(tmp_path.rglob("*unlab*"))


PREPARE = """
import struct, sys, numpy as np, tensorflow_datasets as tfds
from pathlib import Path
from PIL import Image
from tensorflow_datasets.core.utils import gcs_utils
gcs_utils._is_gcs_disabled = True

class Shades(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("2.0.0")
    def _info(self):
        features = {"id": tfds.features.Text(), "photo": tfds.features.Image(),
                    "kind": tfds.features.ClassLabel(names=["z", "a"])}
        return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))
    def _split_generators(self, manager):
        return {"train": self._generate_examples(0), "validation": self._generate_examples(10),
                "test": self._generate_examples(-1)}
    def _generate_examples(self, first):
        for n in range(4):
            image = Image.new("RGB", (3 + n, 4), (abs(first) + n,) * 3)
            yield n, {"id": "x" * n, "photo": image, "kind": -1 if first < 0 else n % 2}

builder = Shades(file_format="array_record")
builder.download_and_prepare()

# A copy as TensorFlow writes it, less the checksums.
from array_record.python.array_record_module import ArrayRecordReader
Path(sys.argv[1]).mkdir()
for file in Path(builder.data_dir).iterdir():
    data = file.read_bytes().replace(b"array_record", b"tfrecord")
    if "array_record" in file.name:
        records = ArrayRecordReader(str(file)).read_all()
        data = b"".join(struct.pack("<QI", len(record), 0) + record + bytes(4) for record in records)
    Path(sys.argv[1], file.name.replace("array_record", "tfrecord")).write_bytes(data)
"""


def test_any_prepared_data_set_opens_by_name_or_folder_in_either_format(tmp_path):
    (tmp_path / "prepare.py").write_text(PREPARE)
    subprocess.run([sys.executable, tmp_path / "prepare.py", tmp_path / "records"], check=True)
    for spec, count in (("shades", 4), (f"{tmp_path / 'records'},train=train[1:]", 3)):
        data = open_dataset(spec)
        assert data.class_names == ("z", "a") and list(data.splits) == ["train", "val"]
        shades = np.asarray(data.split("all").images(Preprocess(1, (0,), (1,)))).ravel()
        assert len(set(shades[:count]) & {0, 1, 2, 3}) == count and sorted(shades[count:]) == [10, 11, 12, 13]
        assert (shades % 2 == data.split("all").labels).all()
    for shard in (tmp_path / "records").glob("*train.tfrecord*"):
        shard.write_bytes(shard.read_bytes()[:-9])
    with pytest.raises(InputError, match="is truncated"):
        open_dataset(spec)


def test_an_unknown_name_gets_a_suggestion():
    with pytest.raises(InputError, match="Did you mean 'mnist'"):
        open_dataset("mnsit")


@pytest.mark.skipif(find_spec("tensorflow") is not None, reason="TensorFlow would prepare it")
def test_other_data_sets_ask_for_the_extra():
    with pytest.raises(InputError, match=r"\[tensorflow\]"):
        open_dataset("beans")
