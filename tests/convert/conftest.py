import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.convert.samples import error, images_for


@pytest.fixture
def seeded():
    pytest.importorskip("torch").manual_seed(0)


@pytest.fixture(scope="session")
def agree():
    """Asserts that a classifier and a PyTorch module compute the same, and that it depends on the image."""
    torch = pytest.importorskip("torch")

    def agree(classifier, module, form=lambda logits: logits):
        images = images_for(classifier.model)
        with torch.no_grad():
            theirs = module.eval()(torch.from_numpy(images.transpose(0, 3, 1, 2).copy()))
        theirs = getattr(theirs, "logits", theirs)
        assert error(theirs[0], theirs[1]) > 1e-4
        assert error(form(classifier(images)), theirs) < 1e-5

    return agree


@pytest.fixture(scope="session")
def trained():
    """Gives a module weights under which every layer matters, as training would."""
    torch = pytest.importorskip("torch")

    def trained(module):
        generator = torch.Generator().manual_seed(1)
        for key, tensor in module.state_dict().items():
            if tensor.ndim == 1 and key.endswith(("weight", "running_var")):
                tensor.uniform_(0.5, 1.5, generator=generator)
            elif tensor.is_floating_point():
                tensor.normal_(
                    0, (1.5 / tensor[0].numel()) ** 0.5 if key.endswith("weight") else 0.1, generator=generator
                )
        return module

    return trained


class Files(BaseHTTPRequestHandler):
    """Serves `server.files`, with the headers by which the Hugging Face hub describes a file or its absence."""

    def do_HEAD(self):
        self.server.requests.append(self.path)
        content = self.server.files.get(self.path)
        repository = self.path.partition("/resolve/")[0]
        known = any(path.startswith(f"{repository}/") for path in self.server.files)
        self.send_response(200 if content is not None else 404 if known else 401)
        if content is None:
            self.send_header("X-Error-Code", "EntryNotFound" if known else "RepoNotFound")
        self.send_header("X-Repo-Commit", self.server.commit)
        self.send_header("ETag", f'"{hashlib.sha1(content or b"").hexdigest()}"')
        self.send_header("Content-Length", str(len(content or b"")))
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(self.server.files.get(self.path, b""))

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Files) as server:
        server.files, server.requests, server.commit = {}, [], "c" * 40
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()
