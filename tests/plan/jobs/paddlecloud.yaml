platform: paddlecloud
env: {TRAINING_ROLE: TRAINER, PADDLE_IS_LOCAL: "0", PADDLE_TRAINERS: "<a>,<b>", PADDLE_TRAINERS_NUM: "2", PADDLE_PORT: "35789"}
nodes:
  - {dns: a, env: {POD_IP: <a>, PADDLE_TRAINER_ID: "0"}, is: worker 0}
  - {dns: b, env: {POD_IP: <b>, PADDLE_TRAINER_ID: "1"}, is: worker 1}
