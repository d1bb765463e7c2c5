"""Runs src/train.py through ModelTrainer, which bypasses the image's entrypoint."""

import argparse
from pathlib import Path

from sagemaker.modules import Session
from sagemaker.modules.configs import Compute, SourceCode
from sagemaker.modules.train.model_trainer import Mode, ModelTrainer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("image", help="ModelTrainer's own script needs bash, Python and pip in it")
parser.add_argument("output", type=Path)
args = parser.parse_args()

output = args.output.resolve()
output.mkdir(parents=True, exist_ok=True)
ModelTrainer(
    training_image=args.image,
    source_code=SourceCode(
        source_dir=str(Path(__file__).resolve().parent / "src"),
        command="trainit --launcher mpi --nproc-per-node 2 -- python3 train.py --steps 100",
    ),
    compute=Compute(instance_type="local_cpu", instance_count=2),
    training_mode=Mode.LOCAL_CONTAINER,
    local_container_root=str(output),
    sagemaker_session=Session(),
).train()
