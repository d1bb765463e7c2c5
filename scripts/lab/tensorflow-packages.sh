# TensorFlow for CPUs. packages/ is for the Python of image-fleet.
uv pip install --target packages --python-version 3.11 'tensorflow-cpu==2.19.*'
