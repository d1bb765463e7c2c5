# HDFS and a two-node MPI job. `make demo-cluster` builds the image, sets the variables and runs it.

x-job: &job
  SM_HOSTS: '["algo-1", "algo-2"]'
  # Both nodes share this machine's cores, so a waiting rank should not spin.
  OMPI_MCA_mpi_yield_when_idle: "1"

x-node: &node
  image: trainit-mpi
  shm_size: 1gb
  command: >-
    --launcher mpi --nproc-per-node 2 --data hdfs://hdfs:8020/digits -- python3 train.py
  depends_on:
    hdfs: {condition: service_healthy}

services:
  # The nodes differ only in what SageMaker would tell them.
  algo-1:
    <<: *node
    hostname: algo-1
    environment: {<<: *job, SM_CURRENT_HOST: algo-1}
  algo-2:
    <<: *node
    hostname: algo-2
    environment: {<<: *job, SM_CURRENT_HOST: algo-2}

  # Java and Hadoop are mounted here alone; the image has neither.
  hdfs:
    image: trainit-mpi
    hostname: hdfs
    command:
      - bash
      - -c
      - |
        /opt/scripts/hdfs -a hdfs /hdfs |
          { read -r && /opt/hadoop/bin/hadoop fs -put /digits / && touch /hdfs/seeded; }
    environment: {HADOOP_PREFIX: /opt/hadoop, HADOOP_CONF_DIR: /hdfs/conf}
    volumes:
      - ../scripts:/opt/scripts:ro
      - ${HADOOP_PREFIX:?run make demo-cluster}:/opt/hadoop:ro
      - ${DIGITS:?run make demo-cluster}:/digits:ro
    tmpfs: /hdfs
    healthcheck:
      test: [CMD, test, -e, /hdfs/seeded]
      interval: 1s
      retries: 180

networks:
  default: {internal: true}
