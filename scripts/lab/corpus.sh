# Real small files for the staging benchmark: C++ headers and Python packages.
conda libboost-headers
uv pip install --python python3 --no-deps --target "$prefix/packages" \
  django==5.1.4 pandas==2.2.3 scipy==1.14.1 sympy==1.13.3 transformers==4.47.1
