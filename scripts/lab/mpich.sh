# conda-forge's MPICH. With bin/ first on PATH, `mpirun` is this one and `python3` has mpi4py.
conda 'mpich=4' mpi4py python=3.12
