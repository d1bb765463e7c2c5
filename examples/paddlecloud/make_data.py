"""Writes synthetic click logs as FOLDER/train.tar.gz and FOLDER/test.tar.gz.

Each line has a user, an advert, a site and whether there was a click, in Paddle's slot format:
every slot is its length followed by its values.
"""

import io
import math
import random
import sys
import tarfile
from pathlib import Path

IDS_PER_SLOT = 50
SLOTS = 3


def clicks(count: int, appeal: list[float], rng: random.Random) -> bytes:
    lines = []
    for _ in range(count):
        # Paddle drops the id 0.
        ids = [1 + slot * IDS_PER_SLOT + rng.randrange(IDS_PER_SLOT) for slot in range(SLOTS)]
        chance = 1 / (1 + math.exp(-sum(appeal[i - 1] for i in ids)))
        values = [*ids, int(rng.random() < chance)]
        lines.append(" ".join(f"1 {value}" for value in values) + "\n")
    return "".join(lines).encode()


def main() -> None:
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    rng = random.Random(0)
    appeal = [rng.gauss(0, 2) for _ in range(SLOTS * IDS_PER_SLOT)]
    for name, count in [("train", 8000), ("test", 1000)]:
        content = clicks(count, appeal, rng)
        member = tarfile.TarInfo(f"{name}.txt")
        member.size = len(content)
        with tarfile.open(folder / f"{name}.tar.gz", "w:gz") as archive:
            archive.addfile(member, io.BytesIO(content))


if __name__ == "__main__":
    main()
