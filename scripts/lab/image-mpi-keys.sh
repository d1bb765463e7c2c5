# The MPI image prepared by hand, as trainit's peers need it: baked keys, and host keys unchecked.
# inputs: docker/mpi.Dockerfile
base=$(image_of image-mpi)
image <<END
FROM $base
RUN ssh-keygen -A && mkdir -p /run/sshd /root/.ssh \
 && ssh-keygen -q -t ed25519 -N '' -f /root/.ssh/id_ed25519 \
 && cp /root/.ssh/id_ed25519.pub /root/.ssh/authorized_keys \
 && echo 'StrictHostKeyChecking no' >/root/.ssh/config
END
