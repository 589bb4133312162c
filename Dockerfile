# Two images:
#   docker build --target operator -t REGISTRY/kuberefit-operator:0.1.0 .   (also the rendezvous)
#   docker build --target agent -t REGISTRY/kuberefit-agent:0.1.0 .
# BASE is any image with glibc, libstdc++, and Python 3.11 or later with its venv module.
ARG BASE=python:3.12-slim

FROM ${BASE} AS base
# Pods may run as a user that has no passwd entry, and libraries then look at USER.
ENV PATH=/opt/kuberefit/bin:$PATH PIP_NO_CACHE_DIR=1 PYTHONUNBUFFERED=1 USER=kuberefit
RUN python3 -m venv /opt/kuberefit
ENTRYPOINT ["kuberefit"]

FROM base AS wheel
COPY pyproject.toml README.md /source/
COPY agent /source/agent
COPY operator /source/operator
RUN pip wheel --no-deps --wheel-dir /wheel /source

FROM base AS operator
COPY --from=wheel /wheel /wheel
RUN pip install "$(echo /wheel/*.whl)[operator]"
USER 65532:65532
CMD ["operator"]

FROM base AS agent
# The sidecar uses no GPU, so an index with a CPU build of torch saves several GB.
ARG PIP_EXTRA_INDEX_URL=""
# The large packages come first, so that a change to the source does not fetch them again.
RUN pip install torch nixl
COPY --from=wheel /wheel /wheel
RUN pip install "$(echo /wheel/*.whl)[agent]"
USER 65532:65532
CMD ["agent"]
