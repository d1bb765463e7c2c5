"""What every package holds: the binary, the files that it generates, and the licences."""

import json
import os
import struct
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from . import licences

ROOT = Path(__file__).resolve().parents[2]
MACHINES = {62: "x86_64", 183: "aarch64"}
PT_INTERP = 3
# 1980, before which a zip file has no dates.
EARLIEST = 315532800


class DistError(Exception):
    pass


@dataclass(frozen=True)
class Release:
    version: str
    summary: str
    licence: str
    machine: str
    # Every file's date, so that one binary always gives the same tarball and wheel.
    time: int
    binary: bytes
    # By path under share/.
    shared: dict[str, bytes]
    # By file name.
    licences: dict[str, bytes]

    @staticmethod
    def load(path: Path, runner: list[str]) -> "Release":
        binary = path.read_bytes()
        machine = static_machine(path, binary)
        target = f"{machine}-unknown-linux-gnu"
        cargo = ["cargo", "metadata", "--locked", "--format-version=1", "--filter-platform", target]
        metadata = json.loads(output(*cargo))
        own = next(p for p in metadata["packages"] if p["id"] == metadata["resolve"]["root"])
        says = output(*runner, str(path), "--version")
        if says != f"trainit {own['version']}":
            raise DistError(f"{path} is `{says}`, and this checkout is trainit {own['version']}")

        with tempfile.TemporaryDirectory() as share:
            output(*runner, str(path), "__generate", share)
            files = sorted(file for file in Path(share).rglob("*") if file.is_file())
            shared = {str(file.relative_to(share)): file.read_bytes() for file in files}
        texts = {
            "LICENSE": (ROOT / "LICENSE").read_bytes(),
            licences.FILE: licences.notices(metadata).encode(),
        }
        about = own["version"], own["description"], own["license"]
        return Release(*about, machine, source_time(), binary, shared, texts)

    @property
    def stem(self) -> str:
        return f"trainit-{self.version}-{self.machine}-linux"


def output(*command: str) -> str:
    done = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True)
    return done.stdout.strip()


def static_machine(path: Path, elf: bytes) -> str:
    """The packages promise to run with any C library or none, so nothing else is packed."""
    is_elf = len(elf) >= 64 and elf.startswith(b"\x7fELF\x02\x01")
    machine = MACHINES.get(struct.unpack_from("<H", elf, 18)[0]) if is_elf else None
    if machine is None:
        raise DistError(f"{path} is no Linux program for {' or '.join(MACHINES.values())}")
    (table,) = struct.unpack_from("<Q", elf, 32)
    size, count = struct.unpack_from("<HH", elf, 54)
    kinds = (elf[at : at + 4] for at in range(table, table + count * size, size))
    if struct.pack("<I", PT_INTERP) in kinds:
        raise DistError(f"{path} is not static; `make build` gives one that is")
    return machine


def source_time() -> int:
    given = os.environ.get("SOURCE_DATE_EPOCH")
    if not given and (ROOT / ".git").exists():
        given = output("git", "log", "-1", "--format=%ct")
    return max(int(given or 0), EARLIEST)
