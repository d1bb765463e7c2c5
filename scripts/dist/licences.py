"""The notices that the code linked into the binary asks to be passed on."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

FILE = "THIRD-PARTY-NOTICES"
NAMES = re.compile(r"(licen[cs]e|copying|copyright|notice|unlicense)(?!.*\.(rs|sh)$)", re.I)
# xz ships these for its tools, which are not built, and zstd as an alternative to BSD.
NOT_TAKEN = re.compile(r"\s*GNU (LESSER )?GENERAL PUBLIC LICENSE")
LGPL = Path("/usr/share/common-licenses/LGPL-2.1")

PREFACE = """\
The trainit binary is linked statically and includes the following.

The GNU C Library, copyright the Free Software Foundation, Inc., under the GNU Lesser General Public
License 2.1 or later. Its source is at https://sourceware.org/glibc/. To link trainit with another
build of it, build trainit from its source.

The Rust standard library, copyright the Rust Project Contributors, under MIT or Apache-2.0, and the
GCC runtime library, under the GCC Runtime Library Exception.

These crates, each of which has its source on crates.io. Their notices follow the list.
"""

Json = dict[str, Any]


def notices(metadata: Json) -> str:
    crates = sorted(linked(metadata), key=lambda crate: (crate["name"], crate["version"]))
    listing = [f"  {crate['name']} {crate['version']}: {crate['license']}" for crate in crates]
    # Most crates carry the same few texts, so each is printed once.
    users: dict[str, list[str]] = {}
    for crate in crates:
        for text in dict.fromkeys(texts_of(crate)):
            users.setdefault(text, []).append(f"{crate['name']} {crate['version']}")
    if LGPL.exists():
        users[LGPL.read_text().strip("\n")] = ["The GNU C Library"]
    rule = "=" * 100
    sections = [f"{rule}\n{', '.join(names)}\n{rule}\n\n{text}\n" for text, names in users.items()]
    return "\n".join([PREFACE, *listing, "", *sections])


def linked(metadata: Json) -> list[Json]:
    """The dependencies, less those that only build or test trainit."""
    packages = {package["id"]: package for package in metadata["packages"]}
    nodes = {node["id"]: node for node in metadata["resolve"]["nodes"]}
    found: dict[str, Json] = {}
    waiting = [metadata["resolve"]["root"]]
    while waiting:
        for edge in nodes[waiting.pop()]["deps"]:
            package = packages[edge["pkg"]]
            is_normal = any(use["kind"] is None for use in edge["dep_kinds"])
            is_macro = any("proc-macro" in target["kind"] for target in package["targets"])
            if is_normal and not is_macro and package["id"] not in found:
                found[package["id"]] = package
                waiting.append(package["id"])
    return list(found.values())


def texts_of(crate: Json) -> Iterator[str]:
    """Every licence file in the crate, those of the C code that it bundles too."""
    folder = Path(crate["manifest_path"]).parent
    files = [
        file
        for file in sorted(folder.rglob("*"))
        if (NAMES.match(file.name) or file.parent.name.upper() == "LICENSES") and file.is_file()
    ]
    texts = (file.read_text(errors="replace").strip("\n").rstrip() for file in files)
    yield from (text for text in texts if not NOT_TAKEN.match(text))
    if not files:
        authors = ", ".join(crate["authors"]) or "its authors"
        yield f"By {authors}, under {crate['license']}. The crate has no licence file."
