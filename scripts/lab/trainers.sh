# Transformers, Accelerate, Lightning and DeepSpeed, on top of the CPU build of PyTorch.
# inputs: scripts/lab/torch.sh
torch=$(need torch)
"$torch/bin/python" -m venv --system-site-packages "$prefix"
verify "$prefix/bin/python" -Sc ''
# pip, since uv would not see the PyTorch of the base environment and would fetch CUDA's.
"$prefix/bin/pip" install -q transformers accelerate lightning ninja
DS_ACCELERATOR=cpu DS_BUILD_OPS=0 "$prefix/bin/pip" install -q --no-build-isolation deepspeed
# The base environment's torchrun would start ranks that lack these packages.
printf '#!%s\nfrom torch.distributed.run import main\nmain()\n' "$prefix/bin/python" >"$prefix/bin/torchrun"
chmod +x "$prefix/bin/torchrun"
