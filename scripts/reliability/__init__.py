"""The same faults against trainit, SageMaker's toolkit and torchrun: docs/reliability.md."""
