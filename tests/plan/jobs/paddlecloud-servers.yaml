# Trainers are counted but not listed, so they meet at the first server.
platform: paddlecloud
env: {PADDLE_IS_LOCAL: "0", PADDLE_PSERVERS: <s>, PADDLE_TRAINERS_NUM: "2", PADDLE_PORT: "30002"}
nodes:
  - {dns: s, env: {TRAINING_ROLE: PSERVER, POD_IP: <s>, PADDLE_TRAINER_ID: "0"}, is: ps 0}
  - {dns: a, env: {TRAINING_ROLE: TRAINER, POD_IP: <a>, PADDLE_TRAINER_ID: "0"}, is: worker 0}
  - {dns: b, env: {TRAINING_ROLE: TRAINER, POD_IP: <b>, PADDLE_TRAINER_ID: "1"}, is: worker 1}
