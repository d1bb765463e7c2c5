# SageMaker's training toolkit with mpi4py and a Python of its own, so that a container can mount it.
conda python=3.11
uv pip install --compile-bytecode --python bin/python sagemaker-training==5.1.4 'mpi4py==4.*'
