# The SageMaker Python SDK, and the Docker Compose that its local mode runs.
need docker
venv 'sagemaker[local]==2.257.*'
docker compose version | grep -q v2 || programs docker-compose=docker-compose
