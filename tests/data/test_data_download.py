import hashlib
import io
import tarfile
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from PIL import Image

from r2mm.data.download import DATASETS, Source, download
from r2mm.data.read import read_dataset
from r2mm.errors import UserError


def zipped(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def tarred(name, content):
    buffer, member, link = io.BytesIO(), tarfile.TarInfo(name), tarfile.TarInfo("link")
    member.size, link.type, link.linkname = len(content), tarfile.SYMTYPE, ".."
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        archive.addfile(member, io.BytesIO(content))
        archive.addfile(link)
    return buffer.getvalue()


@pytest.fixture
def server(monkeypatch):
    """Serves `server.files` on loopback, and hangs up early on names that start with `cut`."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            host.requests.append(name := self.path[1:])
            if name not in host.files:
                return self.send_error(404)
            self.send_response(200)
            self.send_header("Content-Length", len(host.files[name]) + name.startswith("cut"))
            self.end_headers()
            self.wfile.write(host.files[name])

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Handler) as host:
        host.files, host.requests, host.url = {}, [], f"http://127.0.0.1:{host.server_port}"
        threading.Thread(target=host.serve_forever, args=[0.01]).start()
        yield host
        host.shutdown()


def test_a_second_attempt_fetches_only_what_is_missing(server, monkeypatch, tmp_path, capsys):
    image = io.BytesIO()
    Image.new("RGB", (10, 10)).save(image, "PNG")
    server.files["images.zip"] = zipped({"repo/set/images/a.png": image.getvalue(), "repo/logo.png": ""})
    labels = tarred("labels/a.txt", b"0 0.5 0.5 0.2 0.2")
    sources = (
        Source(f"{server.url}/images.zip", inside="repo/set/"),
        Source(f"{server.url}/labels.tar.gz", hashlib.md5(labels).hexdigest()),
    )
    monkeypatch.setitem(DATASETS, "toy", sources)
    with pytest.raises(UserError, match=r"labels\.tar\.gz: .*404"):
        download("toy", tmp_path)
    assert not list(tmp_path.glob("[!.]*"))
    server.files["labels.tar.gz"] = labels
    root = download("toy", tmp_path)
    assert read_dataset(root).split("train")[0].boxes.tolist() == [[4, 4, 6, 6]]
    assert sorted(path.name for path in (root / "toy").iterdir()) == ["images", "labels"]
    assert download("toy", tmp_path) == root
    assert server.requests == ["images.zip", "labels.tar.gz", "labels.tar.gz"]
    assert "100%" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "content", "md5", "message"),
    [
        ("cut.zip", zipped({"a": "b"}), None, "closed before the end"),
        ("a.gz", b"other", "0" * 32, "the checksum is 795f"),
        ("a.zip", b"<html>", None, "cannot unpack"),
        ("a.tar.gz", tarred("a", b"b")[:-8] + bytes(8), None, "CRC"),
        ("a.tar.gz", tarred("../../a", b"b"), None, "outside the folder"),
        ("a.zip", zipped({"..\\a": "b"}), None, "outside the folder"),
        ("a.zip", zipped({"a": bytes(1_000_000)}), None, "over 100 times"),
    ],
    ids=["cut", "checksum", "html", "damaged", "tar path", "zip path", "size"],
)
def test_a_bad_download_leaves_no_file(server, monkeypatch, tmp_path, name, content, md5, message):
    server.files[name] = content
    monkeypatch.setitem(DATASETS, "toy", (Source(f"{server.url}/{name}", md5),))
    with pytest.raises(UserError, match=message):
        download("toy", tmp_path)
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_mistakes_are_named_before_any_request(server, monkeypatch, tmp_path):
    monkeypatch.setitem(DATASETS, "toy", (Source(f"{server.url}/a.zip"),))
    (tmp_path / "mine.txt").touch()
    with pytest.raises(UserError, match="not empty"):
        download("toy", tmp_path)
    with pytest.raises(UserError, match="choose from bccd, voc, coco, cifar10, cifar100, mnist"):
        download("imagenet", tmp_path)
    assert not server.requests
