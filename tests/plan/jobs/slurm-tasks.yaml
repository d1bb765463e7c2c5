platform: slurm
copy-per-rank: true
env: {SLURM_JOB_ID: "77", SLURM_STEP_ID: "1", SLURM_STEP_NODELIST: "n[1-2]", SLURM_STEP_TASKS_PER_NODE: "2,1", SLURM_NTASKS: "3"}
nodes:
  - {dns: n1, env: {SLURM_NODEID: "0", SLURM_LOCALID: "0"}, is: worker 0}
  - {dns: n1, env: {SLURM_NODEID: "0", SLURM_LOCALID: "1"}, is: worker 0}
  - {dns: n2, env: {SLURM_NODEID: "1", SLURM_LOCALID: "0"}, is: worker 1}
