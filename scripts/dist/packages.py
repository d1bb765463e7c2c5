"""One function for each package. Each writes a file into `folder` and returns its path."""

import base64
import gzip
import hashlib
import io
import shutil
import stat
import subprocess
import tarfile
import tempfile
import time
import zipfile
from pathlib import Path

from . import licences
from .release import ROOT, DistError, Release

# Level 9 is much slower and gains little.
LEVEL = 6
DOCKER_MACHINES = {"x86_64": "amd64", "aarch64": "arm64"}
# A static binary needs no C library, so these say only that pip may install it on any Linux.
WHEEL_PLATFORMS = ("manylinux_2_17", "manylinux2014", "musllinux_1_1")


def notices(release: Release, folder: Path) -> Path:
    """A copy to go with the image, which holds the binary alone."""
    path = folder / licences.FILE
    path.write_bytes(release.licences[licences.FILE])
    return path


def tarball(release: Release, folder: Path) -> Path:
    """Laid out as a prefix, so that `--strip-components=1 -C /usr/local` installs it."""
    files = {"bin/trainit": release.binary}
    files |= {f"share/{name}": data for name, data in release.shared.items()}
    files |= {f"share/doc/trainit/{name}": data for name, data in release.licences.items()}
    path = folder / f"{release.stem}.tar.gz"
    # Folders get no entries, which would change the owner and mode of the prefix's own.
    with (
        gzip.GzipFile(path, "wb", LEVEL, mtime=release.time) as packed,
        tarfile.open(fileobj=packed, mode="w") as archive,
    ):
        for name, data in files.items():
            entry = tarfile.TarInfo(f"{release.stem}/{name}")
            entry.size, entry.mtime, entry.mode = len(data), release.time, mode(name)
            archive.addfile(entry, io.BytesIO(data))
    return path


def wheel(release: Release, folder: Path) -> Path:
    """The binary is the wheel's script, so pip puts it on PATH with no Python in front of it."""
    package = f"trainit-{release.version}"
    info = f"{package}.dist-info"
    platforms = [f"{platform}_{release.machine}" for platform in WHEEL_PLATFORMS]

    files = {f"{package}.data/scripts/trainit": release.binary}
    files |= {f"{package}.data/data/share/{name}": data for name, data in release.shared.items()}
    files |= {f"{info}/licenses/{name}": data for name, data in release.licences.items()}
    files[f"{info}/METADATA"] = lines(
        "Metadata-Version: 2.4",
        "Name: trainit",
        f"Version: {release.version}",
        f"Summary: {release.summary}",
        f"License-Expression: {release.licence}",
        *(f"License-File: {name}" for name in release.licences),
        "Classifier: Operating System :: POSIX :: Linux",
    )
    files[f"{info}/WHEEL"] = lines(
        "Wheel-Version: 1.0",
        "Generator: trainit",
        "Root-Is-Purelib: false",
        *(f"Tag: py3-none-{platform}" for platform in platforms),
    )
    record = [f"{name},sha256={digest(data)},{len(data)}" for name, data in files.items()]
    files[f"{info}/RECORD"] = lines(*record, f"{info}/RECORD,,")

    path = folder / f"{package}-py3-none-{'.'.join(sorted(platforms))}.whl"
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in files.items():
            entry = zipfile.ZipInfo(name, time.gmtime(release.time)[:6])
            entry.external_attr = (stat.S_IFREG | mode(name)) << 16
            archive.writestr(entry, data, zipfile.ZIP_DEFLATED, LEVEL)
    return path


def image(release: Release, folder: Path, tag: str) -> Path:
    """Builds docker/Dockerfile, and saves the image for `docker load`."""
    if not shutil.which("docker"):
        raise DistError("the image needs Docker; leave it out with ARGS='--only tarball wheel'")
    with tempfile.TemporaryDirectory() as context:
        binary = Path(context, "dist/trainit")
        binary.parent.mkdir()
        binary.write_bytes(release.binary)
        binary.chmod(0o755)
        shutil.copy(ROOT / "docker/Dockerfile", context)
        platform = f"--platform=linux/{DOCKER_MACHINES[release.machine]}"
        docker("build", "--quiet", "--force-rm", platform, "--tag", tag, context)
    path = folder / f"{release.stem}.image.tar.gz"
    path.write_bytes(gzip.compress(docker("save", tag), LEVEL, mtime=release.time))
    return path


def docker(*args: str) -> bytes:
    return subprocess.run(["docker", *args], stdout=subprocess.PIPE, check=True).stdout


def mode(name: str) -> int:
    return 0o755 if name == "bin/trainit" or name.endswith(".data/scripts/trainit") else 0o644


def lines(*texts: str) -> bytes:
    return "".join(f"{text}\n" for text in texts).encode()


def digest(data: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()
