"""Packs a static binary as a tarball, a wheel and an image, with their checksums."""

import argparse
import hashlib
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from . import packages
from .release import DistError, Release

FORMATS = ("tarball", "wheel", "image")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python3 -m dist", description=__doc__)
    parser.add_argument("binary", type=Path, help="a static trainit, built from this checkout")
    parser.add_argument("out", type=Path, help="the folder for the packages")
    parser.add_argument("--only", nargs="+", choices=FORMATS, default=FORMATS)
    parser.add_argument("--image", metavar="TAG", help="default: trainit:VERSION")
    parser.add_argument("--runner", default="", help="an emulator, for another machine's binary")
    args = parser.parse_args()

    release = Release.load(args.binary.resolve(), shlex.split(args.runner))
    args.out.mkdir(parents=True, exist_ok=True)
    # The checksums move into place last, and only when every package has been made.
    with tempfile.TemporaryDirectory(dir=args.out, prefix=".pack") as scratch:
        folder = Path(scratch)
        made = [packages.notices(release, folder)]
        if "tarball" in args.only:
            made.append(packages.tarball(release, folder))
        if "wheel" in args.only:
            made.append(packages.wheel(release, folder))
        if "image" in args.only:
            made.append(packages.image(release, folder, args.image or f"trainit:{release.version}"))
        sums = folder / "SHA256SUMS"
        sums.write_text("".join(f"{sha256(path)}  {path.name}\n" for path in made))
        for path in [*made, sums]:
            print(path.replace(args.out / path.name))


def sha256(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


if __name__ == "__main__":
    try:
        main()
    except (DistError, OSError, subprocess.SubprocessError) as error:
        sys.exit(f"dist: error: {error}")
