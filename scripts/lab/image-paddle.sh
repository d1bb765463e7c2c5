# Python 3.11 and what PaddlePaddle links to. The tests mount the packages of paddle-ps.
base=$(image_of image-base)
image <<END
FROM $base
RUN apt-get update \
 && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
      python3 python-is-python3 libgomp1 \
 && rm -rf /var/lib/apt/lists/*
END
