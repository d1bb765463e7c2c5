# Plain Debian with `tc` and `ip`, so that a container can limit or block its own traffic.
base=$(image_of image-base)
image <<END
FROM $base
RUN apt-get update && apt-get install -y --no-install-recommends iproute2 && rm -rf /var/lib/apt/lists/*
END
