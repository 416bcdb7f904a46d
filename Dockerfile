FROM python:3.11-slim

# Of pyproject.toml, as in `--build-arg EXTRAS=cuda`.
ARG EXTRAS=
COPY . /source
RUN pip install --no-cache-dir --constraint /source/constraints.txt "/source${EXTRAS:+[$EXTRAS]}" && rm -r /source

ENV SHARDCTL_HOME=/data
ENV HF_HOME=/data/cache/huggingface

# A new named volume takes its owner from the folder that it covers.
RUN useradd --uid 10001 --create-home shardctl \
    && install -d -o shardctl -g shardctl -m 0700 /data /data/cache /data/state /data/key
USER 10001

EXPOSE 7700 7701 7702
ENTRYPOINT ["shardctl"]
CMD ["--help"]
