"""Runs src/train.py on two instances in the SageMaker SDK's local mode (sagemaker[local]<3)."""

import argparse
from pathlib import Path

from sagemaker.local import LocalSession
from sagemaker.pytorch import PyTorch

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("image")
parser.add_argument("output", type=Path)
parser.add_argument("--lr", type=float, default=0.1)
args = parser.parse_args()

output = args.output.resolve()
output.mkdir(parents=True, exist_ok=True)
session = LocalSession()
session.config = {"local": {"local_code": True, "container_root": str(output)}}
PyTorch(
    image_uri=args.image,
    source_dir=str(Path(__file__).resolve().parent / "src"),
    entry_point="train.py",
    hyperparameters={"steps": 100, "lr": args.lr},
    distribution={"mpi": {"enabled": True, "processes_per_host": 2}},
    instance_type="local",
    instance_count=2,
    output_path=output.as_uri(),
    role="arn:aws:iam::111122223333:role/unused-in-local-mode",
    sagemaker_session=session,
).fit()
