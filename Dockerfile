# torch's wheels bring their own CUDA libraries, and the NVIDIA container runtime brings the driver.
FROM nvidia/cuda:13.0.2-base-ubuntu24.04

# Triton compiles a small C launcher for each kernel, and LightGBM needs OpenMP.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        ca-certificates gcc libc6-dev libgomp1 python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/*

ENV PATH=/opt/finetune/bin:$PATH PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
WORKDIR /opt/source

# torch is most of the image. In a layer of its own, it is not downloaded again when the code changes.
COPY pins.txt ./
RUN python3 -m venv /opt/finetune && pip install -c pins.txt torch

COPY pyproject.toml ./
COPY conf conf
COPY finetune finetune
COPY hydra_plugins hydra_plugins
RUN pip install -c pins.txt '.[all]' && finetune --version

# Both folders are open to any user, so that `docker run --user "$(id -u)"` works and leaves files that are yours.
RUN useradd --no-create-home --home-dir /cache --uid 10001 finetune && install -d -m 1777 /cache /data
ENV XDG_CACHE_HOME=/cache HF_HOME=/cache/huggingface TRITON_CACHE_DIR=/cache/triton \
    TORCHINDUCTOR_CACHE_DIR=/cache/inductor FINETUNE_EMBEDDINGS=/cache/embeddings USER=finetune HOME=/cache
USER finetune
VOLUME /cache
WORKDIR /data

ENTRYPOINT ["finetune"]
CMD ["--help"]
