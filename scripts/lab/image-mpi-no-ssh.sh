# The MPI image with neither an ssh client nor a server.
# inputs: docker/mpi.Dockerfile
base=$(image_of image-mpi)
image <<END
FROM $base
RUN dpkg --purge --force-depends openssh-server openssh-sftp-server openssh-client
END
