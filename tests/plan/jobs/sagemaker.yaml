platform: sagemaker
env: {SM_HOSTS: '["algo-1","algo-2"]', TRAINING_JOB_NAME: job}
nodes:
  - {dns: algo-1, hostname: aws, env: {SM_CURRENT_HOST: algo-1}, is: worker 0}
  - {dns: algo-2, hostname: aws, env: {SM_CURRENT_HOST: algo-2}, is: worker 1}
