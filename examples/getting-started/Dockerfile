FROM your-pytorch-image
COPY trainit /usr/local/bin/
COPY train.py /job/
WORKDIR /job
ENTRYPOINT ["trainit"]
