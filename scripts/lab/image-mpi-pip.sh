# The MPI image with pip, without which the start script of SageMaker's ModelTrainer stops.
# inputs: docker/mpi.Dockerfile
base=$(image_of image-mpi)
image <<END
FROM $base
RUN apt-get update \
 && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends python3-pip \
 && rm -rf /var/lib/apt/lists/*
END
