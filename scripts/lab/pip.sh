# A Python that can install wheels and build a setup.py with no index.
venv --compile-bytecode 'pip==25.*' 'setuptools==80.*'
