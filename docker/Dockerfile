# From the top of a clone:  docker build -f docker/Dockerfile -t nemo-rl .
# Then:  docker run --gpus all --ipc=host nemo-rl nemo-rl doctor
# Or:    docker run --gpus all --ipc=host -v "$PWD":/out nemo-rl python benchmarks/gpu_report.py --output /out/report.md
# Docker's default of 64 MB of shared memory is too little for Ray and NCCL, hence --ipc=host.
# The reward `code` makes namespaces for its sandbox, which Docker forbids by default. A job that uses it also needs
#   --security-opt seccomp=unconfined --security-opt apparmor=unconfined --security-opt systempaths=unconfined
# The CUDA libraries come with the locked wheels, and the driver from the host.
FROM python:3.12-slim-bookworm

# Triton compiles with gcc at run time, and KubeRay's probes call wget. Without the InfiniBand libraries and their
# drivers, NCCL would fall back to TCP and say nothing. bubblewrap is the sandbox of the reward `code`.
RUN apt-get update \
    && apt-get install -y --no-install-recommends \
        bubblewrap build-essential wget libibverbs1 ibverbs-providers librdmacm1 \
    && rm -rf /var/lib/apt/lists/*
RUN pip install --no-cache-dir uv==0.13.15

WORKDIR /opt/nemo-rl
ENV UV_PROJECT_ENVIRONMENT=/opt/venv UV_NO_CACHE=1 UV_COMPILE_BYTECODE=1 UV_PYTHON_DOWNLOADS=never
# The dependencies have a layer of their own, which a change to the code does not rebuild.
COPY pyproject.toml uv.lock ./
# FlashAttention 4 is for Hopper and Blackwell GPUs. It compiles its kernels at run time, and needs no nvcc for that.
RUN uv sync --locked --no-dev --extra flash-attn-4 --no-install-project
# FlashInfer, which vLLM chooses on a B200, would otherwise compile its kernels with nvcc, which is not here.
# A build has no GPU, and vLLM's command does not start without a device. The kernels follow torch's CUDA all the same.
RUN VLLM_TARGET_DEVICE=cpu /opt/venv/bin/vllm download-kernels
COPY README.md ./
COPY benchmarks benchmarks
COPY configs configs
COPY examples examples
COPY nemo_rl nemo_rl
RUN uv sync --locked --no-dev --extra flash-attn-4 --inexact

ENV PATH=/opt/venv/bin:$PATH NVIDIA_DRIVER_CAPABILITIES=compute,utility
ENV RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=""
CMD ["nemo-rl", "--help"]
