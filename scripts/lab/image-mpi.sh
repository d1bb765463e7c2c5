# The MPI training image without trainit, which the tests mount: Open MPI 4.1, OpenSSH, mpi4py, NumPy.
# inputs: docker/mpi.Dockerfile
base=$(image_of image-base)
image --target runtime --build-arg "BASE_IMAGE=$base" <"$scripts/../docker/mpi.Dockerfile"
