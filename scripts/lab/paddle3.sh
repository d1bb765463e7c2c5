# PaddlePaddle 3 for CPUs, in bin/python. It trains collectively, and has no parameter server.
venv 'paddlepaddle==3.3.*' setuptools
