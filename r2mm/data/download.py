"""Public data sets, fetched from their homes."""

import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from gzip import BadGzipFile
from http.client import HTTPException
from pathlib import Path, PureWindowsPath
from typing import IO, NamedTuple
from urllib.request import urlopen

from rich.console import Console
from rich.progress import DownloadColumn, Progress, TransferSpeedColumn

from r2mm.errors import UserError

_TIMEOUT_SECONDS = 60
_CHUNK_BYTES = 1 << 20
_MAX_EXPANSION = 100  # images hardly compress, so an archive that grows more is not a data set


class Source(NamedTuple):
    url: str
    md5: str | None = None  # as torchvision records it, where it has one
    inside: str = ""  # the only folder of the archive to keep


_VOC = "https://thor.robots.ox.ac.uk/pascal/VOC"
_COCO = "http://images.cocodataset.org"
_MNIST = "https://ossci-datasets.s3.amazonaws.com/mnist"
DATASETS: dict[str, tuple[Source, ...]] = {
    "bccd": (
        Source(
            "https://github.com/Shenggan/BCCD_Dataset/archive/refs/heads/master.zip",
            inside="BCCD_Dataset-master/BCCD/",
        ),
    ),
    "voc": (
        Source(f"{_VOC}/voc2007/VOCtrainval_06-Nov-2007.tar", "c52e279531787c972589f7e41ab4ae64"),
        Source(f"{_VOC}/voc2007/VOCtest_06-Nov-2007.tar", "b6e924de25625d8de591ea690078ad9f"),
        Source(f"{_VOC}/voc2012/VOCtrainval_11-May-2012.tar", "6cd6e144f989b92b3379bac3b3de84fd"),
    ),
    "coco": (
        Source(f"{_COCO}/annotations/annotations_trainval2017.zip"),
        Source(f"{_COCO}/zips/val2017.zip"),
        Source(f"{_COCO}/zips/train2017.zip"),
    ),
    "cifar10": (Source("https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz"),),
    "cifar100": (Source("https://www.cs.toronto.edu/~kriz/cifar-100-binary.tar.gz"),),
    "mnist": (
        Source(f"{_MNIST}/train-images-idx3-ubyte.gz", "f68b3c2dcbeaaa9fbdd348bbdeb94873"),
        Source(f"{_MNIST}/train-labels-idx1-ubyte.gz", "d53e105ee54ea40749a09fcbcd1e9432"),
        Source(f"{_MNIST}/t10k-images-idx3-ubyte.gz", "9fb629c4189551a2d022fa330f9573f3"),
        Source(f"{_MNIST}/t10k-labels-idx1-ubyte.gz", "ec29112dd5afa0611ce80d1b7f02629c"),
    ),
}


def download(name: str, folder: str | Path) -> Path:
    """Put a data set into `folder`, which must be new or empty. The data appears only when it is whole."""
    if name not in DATASETS:
        raise UserError(f"there is no data set {name!r} to download; choose from {', '.join(DATASETS)}")
    target = Path(folder).expanduser().resolve()
    # Readers skip hidden folders, and a second attempt finds the archives that were finished.
    work = target / f".{name}.partial"
    unpacked, result = work / "unpacked", target / name
    if (target / f".{name}.complete").exists() and result.is_dir():
        return target
    try:
        if target.exists() and any(not entry.name.startswith(".") for entry in target.iterdir()):
            raise UserError(f"{folder} is not empty; download {name} into a new folder")
        shutil.rmtree(unpacked, ignore_errors=True)
        unpacked.mkdir(parents=True)
        columns = *Progress.get_default_columns(), DownloadColumn(), TransferSpeedColumn()
        with Progress(*columns, console=Console(stderr=True)) as progress:
            for source in DATASETS[name]:
                archive = work / source.url.rpartition("/")[2]
                if not archive.exists():
                    _fetch(source, archive, progress)
                _unpack(source, archive, unpacked, progress)
        (target / f".{name}.complete").touch()
        unpacked.rename(result)
        shutil.rmtree(work)
    except OSError as error:
        raise UserError(f"{folder}: {error.strerror or error}") from None
    finally:
        shutil.rmtree(unpacked, ignore_errors=True)
    return target


def _fetch(source: Source, archive: Path, progress: Progress) -> None:
    """torch's and torchvision's downloaders have no timeout and accept a cut file, and the latter retries by HTTP."""
    from torchvision.datasets.utils import calculate_md5

    partial = archive.with_name(f"{archive.name}.part")
    try:
        with urlopen(source.url, timeout=_TIMEOUT_SECONDS) as response, partial.open("wb") as file:
            task = progress.add_task(archive.name, total=response.length)
            while chunk := response.read(_CHUNK_BYTES):
                file.write(chunk)
                progress.advance(task, len(chunk))
            if response.length:  # what is still to come
                raise UserError(f"{source.url}: the connection closed before the end; try again")
        if source.md5 and (digest := calculate_md5(partial)) != source.md5:
            raise UserError(f"{source.url}: the checksum is {digest}, not {source.md5}")
        partial.rename(archive)
    except (OSError, HTTPException) as error:
        raise UserError(f"{source.url}: the download failed: {error}") from None
    finally:
        partial.unlink(missing_ok=True)


def _members(file: IO[bytes], name: str) -> Iterator[tuple[str, int, IO[bytes]]]:
    """The name, size and content of each plain file. Unlike in torchvision's extractor, links never count."""
    if name.endswith(".zip"):
        with zipfile.ZipFile(file) as zipped:
            for entry in zipped.infolist():
                if not entry.is_dir():
                    yield entry.filename, entry.file_size, zipped.open(entry)
    else:
        with tarfile.open(fileobj=file) as tar:
            for member in tar:
                if member.isfile() and (content := tar.extractfile(member)):
                    yield member.name, member.size, content
            tar.fileobj.read(_CHUNK_BYTES)  # gzip checks its CRC only at the very end


def _unpack(source: Source, archive: Path, folder: Path, progress: Progress) -> None:
    if not archive.name.endswith((".zip", ".tar", ".tar.gz")):
        shutil.copyfile(archive, folder / archive.name)
        return
    room = archive.stat().st_size * _MAX_EXPANSION
    try:
        with progress.open(archive, "rb", description=f"unpacking {archive.name}") as file:
            for name, size, content in _members(file, archive.name):
                if not name.startswith(source.inside):
                    continue
                place = PureWindowsPath(name.removeprefix(source.inside))  # knows both kinds of slash
                if place.anchor or ".." in place.parts:
                    raise ValueError(f"{name!r} would land outside the folder")
                if (room := room - size) < 0:
                    raise ValueError(f"it grows to over {_MAX_EXPANSION} times its size")
                path = folder.joinpath(*place.parts)
                path.parent.mkdir(parents=True, exist_ok=True)
                with content, path.open("wb") as copy:
                    shutil.copyfileobj(content, copy)
        if not any(folder.iterdir()):
            raise ValueError("the expected files are not in it")
    except (ValueError, EOFError, tarfile.TarError, zipfile.BadZipFile, BadGzipFile, zlib.error) as error:
        archive.unlink()
        raise UserError(f"{source.url}: cannot unpack the archive: {' '.join(str(error).split())}") from None
