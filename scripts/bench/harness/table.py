"""Results as Markdown, with the targets that they meet or miss."""

from collections.abc import Sequence


def ms(value: float) -> str:
    return f"{value * 1000:.{1 if abs(value) < 0.1 else 0}f} ms"


def seconds(value: float) -> str:
    return f"{value:.2f} s"


def mib(value: float) -> str:
    return f"{value / 2**20:.1f} MiB"


def markdown(rows: Sequence[Sequence[str]]) -> str:
    lines = ["| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |" for row in rows]
    return "\n".join([lines[0], "|---" * len(rows[0]) + "|", *lines[1:]])


class Table:
    def __init__(self, title: str, *columns: str) -> None:
        self.title = title
        self.rows: list[Sequence[str]] = [columns]
        self.targets: list[tuple[str, str, bool]] = []

    def row(self, *cells: object) -> None:
        self.rows.append([str(cell) for cell in cells])

    def target(self, claim: str, measured: str, met: bool) -> None:
        """Records a target. One that is missed fails the run."""
        self.targets.append((claim, measured, met))

    def missed(self) -> list[str]:
        return [f"{claim} ({measured})" for claim, measured, met in self.targets if not met]

    def __str__(self) -> str:
        parts = [f"### {self.title}", markdown(self.rows)]
        verdicts = [(*target[:2], "met" if target[2] else "**missed**") for target in self.targets]
        if verdicts:
            parts.append(markdown([("Target", "Measured", "Result"), *verdicts]))
        return "\n\n".join(parts)
