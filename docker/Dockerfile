# From the top of a clone:  docker build -f docker/Dockerfile -t nemo-rl .
# The CUDA libraries come with the locked wheels, and the driver from the host.
FROM python:3.12-slim-bookworm

# Triton compiles with gcc at run time, and KubeRay's probes call wget.
RUN apt-get update \
    && apt-get install -y --no-install-recommends build-essential wget \
    && rm -rf /var/lib/apt/lists/*
RUN pip install --no-cache-dir uv==0.13.15

WORKDIR /opt/nemo-rl
ENV UV_PROJECT_ENVIRONMENT=/opt/venv UV_NO_CACHE=1 UV_COMPILE_BYTECODE=1 UV_PYTHON_DOWNLOADS=never
# The dependencies have a layer of their own, which a change to the code does not rebuild.
COPY pyproject.toml uv.lock ./
RUN uv sync --locked --no-dev --no-install-project
COPY README.md ./
COPY configs configs
COPY examples examples
COPY nemo_rl nemo_rl
RUN uv sync --locked --no-dev

ENV PATH=/opt/venv/bin:$PATH NVIDIA_DRIVER_CAPABILITIES=compute,utility
ENV RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=""
CMD ["nemo-rl", "--help"]
