# TensorFlow for CPUs, in bin/python.
venv 'tensorflow-cpu==2.19.*'
