# One process per machine, with the flags of GraphLearn for PyTorch's distributed examples.
#
#   trainit fleet run -f job.yaml --detach
#   trainit fleet -f job.yaml status
#   trainit fleet -f job.yaml logs -f
#   trainit fleet -f job.yaml stop
#
# Each host's `dir` already holds the program and its partition of the graph.
hosts:
  - {address: node1, user: ada, dir: glt, devices: [0, 1], vars: {python: /usr/bin/python3}}
  - {address: node2, user: bob, ssh-port: 2222, dir: graphs/glt, devices: [2, 3], vars: {python: python3}}
  - {address: node3, user: cleo, ssh-port: 2200, dir: /var/tmp/glt, devices: [7, 4], vars: {python: python3.11}}

launcher: node # the program starts one process per device itself
framework: none
base-port: 11345
command:
  - "%{python}"
  - dist_train_sage_supervised.py
  - --dataset=ogbn-products
  - --node_rank=%{node_rank}
  - --num_nodes=%{num_nodes}
  - --num_dataset_partitions=%{num_nodes}
  - --num_training_procs=%{nproc_per_node}
  - --master_addr=%{leader}
  - --training_pg_master_port=%{port}
  - --train_loader_master_port=%{port+1}
  - --test_loader_master_port=%{port+2}

fleet:
  name: graphsage
