# Any training image becomes a SageMaker image. This base has Open MPI, mpi4py and NumPy.
ARG BASE_IMAGE=trainit-mpi
ARG TRAINIT_IMAGE=trainit

FROM ${TRAINIT_IMAGE} AS binary

FROM ${BASE_IMAGE}
COPY --from=binary /trainit /usr/local/bin/trainit
# SageMaker appends the argument `train`.
ENTRYPOINT ["trainit"]
