# An image with Debian's Slurm. Its nodes share the munge key that the package makes.
base=$(image_of image-base)
image <<END
FROM $base
RUN apt-get update \
 && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
      slurmctld slurmd slurm-client munge \
 && rm -rf /var/lib/apt/lists/* /var/cache/apt/archives/*.deb
END
