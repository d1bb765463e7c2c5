# An MPI training image. It needs no keys and no ssh set-up: trainit makes both for each job.
ARG BASE_IMAGE=debian:bookworm-slim
ARG TRAINIT_IMAGE=trainit

FROM ${BASE_IMAGE} AS runtime
# Installing openssh-server makes host keys, which no image should carry.
RUN apt-get update \
 && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
      openmpi-bin openssh-client openssh-server python3-mpi4py python3-numpy \
 && rm -rf /etc/ssh/ssh_host_* /var/lib/apt/lists/* /var/cache/apt/archives/*.deb

FROM ${TRAINIT_IMAGE} AS binary

FROM runtime
COPY --from=binary /trainit /usr/local/bin/trainit
COPY examples/digits/train.py /workspace/
WORKDIR /workspace
ENTRYPOINT ["trainit"]
