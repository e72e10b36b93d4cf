"""Downloads and extracts archives."""

import lzma
import tarfile
import zipfile
import zlib
from gzip import BadGzipFile
from pathlib import Path
from typing import NamedTuple

from fsljax import console, files
from fsljax.errors import UserError

SUFFIXES = (".tar", ".gz", ".tgz", ".bz2", ".xz", ".zip")
_ZIP_SIGNATURE = b"PK"
_CONNECT_TIMEOUT_SECONDS = 4
_READ_TIMEOUT_SECONDS = 30


class Download(NamedTuple):
    """The URL and the MD5 checksum of an archive."""

    url: str
    md5: str

    @property
    def file_name(self) -> str:
        return self.url.rpartition("/")[2]


DOWNLOADS = {
    "cifar": Download("https://www.cs.toronto.edu/~kriz/cifar-100-python.tar.gz", "eb9058c3a382ffc7106e4002c42a8d85"),
    "cub": Download(
        "https://data.caltech.edu/records/65de6-vp158/files/CUB_200_2011.tgz", "97eceeb196236b17998738112f37df78"
    ),
}


def download_archive(download: Download) -> Path:
    """Download an archive into the cache, unless it is already there.

    Args:
        download: The URL and the checksum. A file that fails the checksum is not kept.

    Returns:
        The path of the cached archive.

    Raises:
        UserError: If the download fails or has the wrong checksum.
    """
    path = files.get_cache_directory() / "downloads" / download.file_name
    if path.exists():
        return path
    import pooch

    pooch.get_logger().setLevel("ERROR")
    path.parent.mkdir(parents=True, exist_ok=True)
    console.log_info(f"Downloading {download.url}")
    downloader = pooch.HTTPDownloader(progressbar=True, timeout=(_CONNECT_TIMEOUT_SECONDS, _READ_TIMEOUT_SECONDS))
    remedy = f"Download {download.url} manually, and pass it as --data=PATH/{download.file_name}"
    try:
        pooch.retrieve(download.url, f"md5:{download.md5}", path.name, path.parent, downloader=downloader)
    except ValueError as error:
        raise UserError(f"The download has the wrong checksum: it is truncated, or a web page. {remedy}") from error
    except OSError as error:
        raise UserError(f"The download failed ({error.strerror or type(error).__name__}). {remedy}") from error
    return path


def is_archive(path: Path) -> bool:
    """Whether `path` is a tar or zip archive, by its extension or its content."""
    return path.name.lower().endswith(SUFFIXES) or zipfile.is_zipfile(path) or tarfile.is_tarfile(path)


def extract_archive(archive: Path, output_directory: Path) -> None:
    """Extract a tar or zip archive.

    Args:
        archive: The path of the archive.
        output_directory: The directory to extract into. Nothing is written outside it.

    Raises:
        UserError: If the archive is corrupt, encrypted or unsafe, or is a zip whose file names are not UTF-8.
    """
    files.check_not_html(archive, "an archive")
    with archive.open("rb") as file:
        is_zip = file.read(len(_ZIP_SIGNATURE)) == _ZIP_SIGNATURE
    console.log_info(f"Extracting {archive}")
    try:
        if is_zip:
            _extract_zip(archive, output_directory)
        else:
            _extract_tar(archive, output_directory)
    except UnicodeDecodeError as error:
        raise UserError(f"{archive} has file names that are not UTF-8. Extract it, and pass the directory.") from error
    except RuntimeError as error:  # zipfile's error for a password or an unsupported compression method
        raise UserError(f"Cannot extract {archive}: {error}. Extract it manually, and pass the directory.") from error
    except tarfile.FilterError as error:
        raise UserError(f"Cannot extract {archive}: a member points outside the output directory: {error}") from error
    except (tarfile.TarError, zipfile.BadZipFile, EOFError, zlib.error, BadGzipFile, lzma.LZMAError) as error:
        raise UserError(f"{archive} is truncated, corrupt, or not a tar or zip archive. Download it again.") from error


def _extract_zip(archive: Path, output_directory: Path) -> None:
    # macOS writes UTF-8 names without setting the flag that declares them.
    with zipfile.ZipFile(archive, metadata_encoding="utf-8") as zip_file:
        zip_file.extractall(output_directory)  # strips "..", drives and leading slashes from member names


def _extract_tar(archive: Path, output_directory: Path) -> None:
    with tarfile.open(archive) as tar_file:
        tar_file.extractall(output_directory, filter="data")
        # tarfile does not detect truncation between two members. A complete archive ends with a block of zeros.
        tar_file.fileobj.seek(tar_file.offset)
        if tar_file.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise EOFError
