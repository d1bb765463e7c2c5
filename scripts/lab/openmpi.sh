# Debian's Open MPI 4.1. With bin/ first on PATH, `mpirun` is this one and `python3` has mpi4py and NumPy.
apt_install openmpi-bin python3-mpi4py python3-numpy
mkdir -p bin
ln -s /usr/bin/mpirun.openmpi bin/mpirun
ln -s /usr/bin/python3 bin/python3
