platform: slurm
env: {SLURM_JOB_ID: "77", SLURM_STEP_ID: "0", SLURM_STEP_NODELIST: "n[09-10]", SLURM_STEP_TASKS_PER_NODE: 1(x2)}
nodes:
  - {dns: n09, env: {SLURMD_NODENAME: n09, SLURM_NODEID: "0", SLURM_LOCALID: "0"}, is: worker 0}
  - {dns: n10, env: {SLURMD_NODENAME: n10, SLURM_NODEID: "1", SLURM_LOCALID: "0"}, is: worker 1}
