platform: azureml
copy-per-rank: true
env: {AZUREML_RUN_ID: run, AZ_BATCH_MASTER_NODE: "<a>:6000", OMPI_COMM_WORLD_SIZE: "4", OMPI_COMM_WORLD_LOCAL_SIZE: "2"}
nodes:
  - {dns: a, env: {OMPI_COMM_WORLD_RANK: "0", OMPI_COMM_WORLD_LOCAL_RANK: "0"}, is: worker 0}
  - {dns: a, env: {OMPI_COMM_WORLD_RANK: "1", OMPI_COMM_WORLD_LOCAL_RANK: "1"}, is: worker 0}
  - {dns: b, env: {OMPI_COMM_WORLD_RANK: "2", OMPI_COMM_WORLD_LOCAL_RANK: "0"}, is: worker 1}
  - {dns: b, env: {OMPI_COMM_WORLD_RANK: "3", OMPI_COMM_WORLD_LOCAL_RANK: "1"}, is: worker 1}
