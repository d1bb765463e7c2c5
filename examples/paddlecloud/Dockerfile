# A PaddleCloud training image. trainit takes the place of the start script.
FROM python:3.11-slim
RUN apt-get update && apt-get install -y --no-install-recommends libgomp1 && rm -rf /var/lib/apt/lists/*
RUN pip install --no-cache-dir paddlepaddle==2.6.2 protobuf==4.25.9 numpy==1.26.4 'setuptools<80'
COPY --from=trainit /trainit /usr/local/bin/trainit
WORKDIR /workspace
COPY train.py .
ENTRYPOINT ["trainit", "train"]
