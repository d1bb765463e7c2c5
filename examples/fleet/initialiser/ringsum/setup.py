"""Like Horovod's build, this one is steered by variables."""

import os

from setuptools import Extension, setup

extension = Extension(
    "ringsum",
    ["ringsum.c"],
    include_dirs=[os.path.join(os.environ["RINGSUM_KERNELS_HOME"], "include")],
    define_macros=[("BACKEND", '"' + os.environ["RINGSUM_BACKEND"] + '"')],
)
setup(name="ringsum", version="1.0", ext_modules=[extension])
