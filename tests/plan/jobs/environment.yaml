platform: environment
env: {MASTER_ADDR: a, MASTER_PORT: "1234", WORLD_SIZE: "2"}
nodes:
  - {dns: a, env: {RANK: "0"}, is: worker 0}
  - {dns: b, env: {RANK: "1"}, is: worker 1}
