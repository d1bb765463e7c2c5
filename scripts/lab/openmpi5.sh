# conda-forge's Open MPI 5. With bin/ first on PATH, `mpirun` is this one and `python3` has mpi4py.
conda 'openmpi=5' mpi4py python=3.12
