# PyTorch with torchrun. conda-forge's CPU build has no CUDA libraries to download.
conda pytorch-cpu python=3.12 numpy 'libblas=*=*openblas'
