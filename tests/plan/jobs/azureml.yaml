platform: azureml
env: {AZUREML_RUN_ID: run, AZUREML_NODE_COUNT: "2", MASTER_ADDR: <a>, MASTER_PORT: "6105", WORLD_SIZE: "2", LOCAL_RANK: "0"}
nodes:
  - {dns: a, env: {NODE_RANK: "0", RANK: "0"}, is: worker 0}
  - {dns: b, env: {NODE_RANK: "1", RANK: "1"}, is: worker 1}
