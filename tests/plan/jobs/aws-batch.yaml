# The main node is not index 0, and is told no address at all.
platform: aws-batch
env: {AWS_BATCH_JOB_NUM_NODES: "3", AWS_BATCH_JOB_MAIN_NODE_INDEX: "1"}
nodes:
  - {dns: a, env: {AWS_BATCH_JOB_ID: "j#0", AWS_BATCH_JOB_NODE_INDEX: "0", AWS_BATCH_JOB_MAIN_NODE_PRIVATE_IPV4_ADDRESS: <b>}, is: worker 1}
  - {dns: b, env: {AWS_BATCH_JOB_ID: "j#1", AWS_BATCH_JOB_NODE_INDEX: "1"}, is: worker 0}
  - {dns: c, env: {AWS_BATCH_JOB_ID: "j#2", AWS_BATCH_JOB_NODE_INDEX: "2", AWS_BATCH_JOB_MAIN_NODE_PRIVATE_IPV4_ADDRESS: <b>}, is: worker 2}
