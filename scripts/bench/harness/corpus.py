"""Archives of real files for the staging suite. They are made once, beside their prerequisite."""

import itertools
import random
import shutil
from collections.abc import Callable
from pathlib import Path

from .system import bare_env, need, output

LARGEST_SMALL_FILE = 1 << 20
LARGE_FILES = 4


def cached(name: str, make: Callable[[Path], object]) -> Path:
    path = need("corpus") / "made" / name
    if not path.exists():
        draft = path.with_name(f"draft-{name}")
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
        make(draft)
        draft.rename(path)
    return path


def shell(script: str, *args: str | Path, **env: str) -> str:
    """Runs a pipeline with the archivers on PATH."""
    variables = bare_env(**env)
    variables["PATH"] = f"{need('archivers')}/bin:{variables['PATH']}"
    return output(["bash", "-eo", "pipefail", "-c", script, "bash", *args], env=variables)


def small_files() -> list[Path]:
    """In the order of a walk, so that an archive holds each folder's files together."""
    roots = [need("corpus") / "packages", need("corpus") / "include"]
    found = (path for root in roots for path in sorted(root.rglob("*")) if path.is_file())
    return [path for path in found if path.stat().st_size <= LARGEST_SMALL_FILE]


def pack_small(target: Path, size: int, compressor: str) -> None:
    """The real files, repeated under new folders. Repeats lie too far apart to compress better."""
    root, names, total = need("corpus"), [], 0
    files = [(path.relative_to(root), path.stat().st_size) for path in small_files()]
    copies = ((f"copy{copy}", *file) for copy in itertools.count() for file in files)
    links = target.with_name("links")
    links.mkdir()
    folders: set[Path] = set()
    for copy, name, length in copies:
        if total >= size:
            break
        if not (links / copy).exists():
            (links / copy).symlink_to(root)
        new = [folder for folder in reversed((copy / name).parents[:-1]) if folder not in folders]
        folders.update(new)
        names += [*new, copy / name]
        total += length
    (links / "list").write_text("".join(f"{name}\n" for name in names))
    pack = 'tar -C "$1" -ch --hard-dereference --no-recursion -T "$1/list"'
    shell(f'{pack} | {compressor} >"$2"', links, target)
    shutil.rmtree(links)


def pack_large(target: Path, size: int, compressor: str) -> None:
    """A few files of real text: the packages' sources and translations, shuffled."""
    texts = [path.read_bytes() for path in small_files() if path.suffix in (".py", ".po")]
    folder = target.with_name("text")
    folder.mkdir()
    choose = random.Random(0).choice
    for index in range(LARGE_FILES):
        with (folder / f"part-{index}.txt").open("wb") as file:
            while file.tell() < size / LARGE_FILES:
                file.write(choose(texts))
    shell(f'tar -C "$1" -c . | {compressor} >"$2"', folder, target)
    shutil.rmtree(folder)


def archive(kind: str, size: int, compressor: str = "pigz") -> Path:
    """A tar.gz of `small` or `large` files that unpacks to `size` bytes."""
    pack = {"small": pack_small, "large": pack_large}[kind]
    name = f"{kind}-{size}-{compressor}"
    return cached(name, lambda folder: pack(folder / "data.tgz", size, compressor)) / "data.tgz"


def tarballs(size: int, count: int) -> Path:
    """The files of the small corpus as `count` archives."""

    def make(folder: Path) -> None:
        split = """cd "$1"; mkdir tree; tar -C tree -xzf "$2"
            (cd tree; find . -type f | sort) >list; split -dn "l/$3" list part-
            for part in part-*; do tar -C tree -cT "$PWD/$part" | pigz >"$part.tgz"; rm "$part"; done
            rm -r tree list"""
        shell(split, folder, archive("small", size), str(count))

    return cached(f"tarballs-{size}-{count}", make)


def objects(count: int) -> Path:
    """A folder of real small files, none of them an archive."""

    def make(folder: Path) -> None:
        sources = [path for path in small_files() if path.suffix in (".py", ".hpp")]
        for index, path in enumerate(random.Random(0).sample(sources, count)):
            (folder / str(index % 20)).mkdir(exist_ok=True)
            shutil.copy(path, folder / str(index % 20) / f"{index}-{path.name}")

    return cached(f"objects-{count}", make)
