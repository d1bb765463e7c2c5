# Prepares machines the way a Horovod build does: a library from a tarball, an extension from git,
# a build with chosen variables, and its output on PYTHONPATH.
#
#   trainit fleet init -f job.yaml      fetch and build; a second time, do nothing
#   trainit fleet run -f job.yaml       a job that imports the extension
#   trainit fleet update -f job.yaml    pull the repository, and rebuild if it changed
#   trainit fleet delete -f job.yaml
#
# `mirror` is your own server. It holds the folders kernels/ and ringsum/ of this example.
hosts:
  - {address: node1, user: ada}
  - {address: node2, user: bob, ssh-port: 2222}
  - {address: node3, user: cleo, ssh-port: 2200, dir: /var/tmp/workspace}

data:
  - {source: "http://mirror:8000/kernels.tar.gz", dest: kernels}
  - {source: "git+git://mirror/ringsum.git@main", dest: ringsum}

setup:
  - run: python3 setup.py --quiet build --force
    dir: ringsum
    env: {RINGSUM_BACKEND: kernels, RINGSUM_KERNELS_HOME: ../kernels}

command: [python3, check.py]

fleet:
  dir: workspace
  paths:
    PYTHONPATH: ringsum/build/lib*
  scripts: scripts
