"""Fetches the Python source of DeepSpeed's releases from PyPI into a cache folder."""

import io
import json
import tarfile
import urllib.request
from pathlib import Path
from urllib.parse import urljoin

from packaging.utils import parse_sdist_filename
from packaging.version import Version

INDEX = "https://pypi.org/simple/deepspeed/"
OLDEST = Version("0.9.0")


def fetch_releases(cache: Path) -> dict[Version, Path]:
    """Returns, oldest first, the folder that holds each release's `deepspeed` package."""
    request = urllib.request.Request(INDEX, headers={"Accept": "application/vnd.pypi.simple.v1+json"})
    with urllib.request.urlopen(request, timeout=60) as response:
        files = [file for file in json.load(response)["files"] if file["filename"].endswith(".tar.gz")]
    urls = {parse_sdist_filename(file["filename"])[1]: urljoin(INDEX, file["url"]) for file in files}
    releases = {version: cache / f"deepspeed-{version}" for version in sorted(urls) if version >= OLDEST}
    for version, folder in releases.items():
        if not folder.exists():
            _unpack(urls[version], cache)
    return releases


def _unpack(url: str, cache: Path) -> None:
    with urllib.request.urlopen(url, timeout=180) as response, tarfile.open(fileobj=io.BytesIO(response.read())) as tar:
        tar.extractall(cache, [member for member in tar if member.name.endswith(".py")], filter="data")
