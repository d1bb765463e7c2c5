# PaddlePaddle 2.6, whose wheel can run a parameter server. packages/ is for image-paddle's Python.
uv pip install --target packages --python-version 3.11 --compile-bytecode \
  paddlepaddle==2.6.2 protobuf==4.25.9 numpy==1.26.4 'setuptools<80'
