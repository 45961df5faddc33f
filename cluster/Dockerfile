# One image for the head, the workers and `raytok serve`. Build it from the top of a clone:
#   docker build -f cluster/Dockerfile -t raytok .
# CuPy's wheels bring NVRTC and the CUDA runtime, so the base needs no toolkit. The driver comes
# from the host.
FROM python:3.11-slim-bookworm

# KubeRay's probes call wget.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends wget \
    && rm -rf /var/lib/apt/lists/*

# cuda12 or cuda13, whichever the nodes' driver supports.
ARG CUDA=cuda12
# The base has no compiler, so pip fetches one for the build and then discards it.
WORKDIR /opt/raytok
COPY pyproject.toml README.md LICENSE ./
COPY raytok raytok
RUN pip install --no-cache-dir ".[${CUDA},serve]" "ray[default]==2.61.*"

ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility RAY_USAGE_STATS_ENABLED=0
RUN useradd --create-home --uid 1000 ray
USER 1000
WORKDIR /home/ray
CMD ["raytok", "--help"]
