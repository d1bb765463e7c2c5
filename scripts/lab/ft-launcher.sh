# NVIDIA's ft_launcher, as a folder for PYTHONPATH. Later releases need a newer glibc than Debian 12's.
# inputs: scripts/lab/trainers.sh
trainers=$(need trainers)
# Its requirement of PyTorch is left out, as pip would fetch the CUDA build.
"$trainers/bin/pip" install -q --target "$prefix" --no-deps nvidia-resiliency-ext==0.4.1 \
  defusedxml nvidia-ml-py pynvml psutil pyyaml
