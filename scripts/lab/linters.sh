# What `make lint` runs, and the packages whose types mypy reads.
venv 'ruff==0.14.*' 'mypy==1.18.*' 'numpy==2.2.*'
programs shellcheck=shellcheck
