# SageMaker's training toolkit: the reference for `trainit train`. Its launcher is bin/train.
venv sagemaker-training==5.1.4
