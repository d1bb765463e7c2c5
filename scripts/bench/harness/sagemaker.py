"""The files and variables that SageMaker gives a container."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

# With these, boto3 has no reason to look for credentials or a region anywhere else.
AWS = {"AWS_ACCESS_KEY_ID": "x", "AWS_SECRET_ACCESS_KEY": "x", "AWS_DEFAULT_REGION": "us-east-1"}


def lay_out(base: Path, host: str, hosts: Sequence[str], settings: Mapping[str, object]) -> Path:
    """Makes `base` an /opt/ml with these hyperparameters, and returns its empty code folder."""
    for folder in ["code", "model", "input/config", "input/data", "output/data"]:
        (base / folder).mkdir(parents=True)
    files = {
        "hyperparameters": {key: json.dumps(value) for key, value in settings.items()},
        "inputdataconfig": {},
        "resourceconfig": {"current_host": host, "hosts": list(hosts)},
    }
    for name, content in files.items():
        (base / f"input/config/{name}.json").write_text(json.dumps(content))
    return base / "code"
