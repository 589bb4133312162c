# The two images, and one for the workloads in examples/:
#   docker build --target operator -t REGISTRY/kuberefit-operator:0.3.0 .   (also the rendezvous)
#   docker build --target agent -t REGISTRY/kuberefit-agent:0.3.0 .
#   docker build --target examples -t REGISTRY/kuberefit-examples:0.3.0 .
# BASE is any image with glibc, libstdc++, and Python 3.11 or later with its venv module.
ARG BASE=python:3.12-slim
# BUILDER compiles the kernels. It also needs Python's headers, and either a C compiler or apt.
ARG BUILDER=${BASE}

FROM ${BASE} AS base
# Pods may run as a user that has no passwd entry, and libraries then look at USER.
ENV PATH=/opt/kuberefit/bin:$PATH PIP_NO_CACHE_DIR=1 PYTHONUNBUFFERED=1 USER=kuberefit
RUN python3 -m venv /opt/kuberefit
ENTRYPOINT ["kuberefit"]

FROM ${BUILDER} AS wheel
RUN command -v cc || (apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev)
RUN python3 -m venv /opt/build
COPY pyproject.toml README.md /source/
COPY agent /source/agent
COPY charts/kuberefit/files /source/charts/kuberefit/files
COPY operator /source/operator
RUN /opt/build/bin/pip wheel --no-cache-dir --no-deps --wheel-dir /wheel /source
# A failed compilation still gives a wheel, which would run the slow NumPy kernels.
RUN python3 -m zipfile --list /wheel/*.whl | grep _passes.abi3.so

FROM base AS operator
COPY --from=wheel /wheel /wheel
RUN pip install "$(echo /wheel/*.whl)[operator]"
USER 65532:65532
CMD ["operator"]

FROM base AS examples
# They use no GPU, so an index with a CPU build of torch saves several GB.
ARG PIP_EXTRA_INDEX_URL=""
# The large packages come first, so that a change to the source does not fetch them again.
RUN pip install torch nixl
COPY --from=wheel /wheel /wheel
RUN pip install "$(echo /wheel/*.whl)[agent]"
USER 65532:65532

FROM base AS agent
# NIXL asks for torch, which it needs only for tensors. For host memory any one of its builds does,
# and without its kernels for expert parallelism.
RUN pip install --no-deps 'nixl-cu13>=1.5' && rm -r /opt/kuberefit/lib/*/site-packages/nixl_ep_cu13
COPY --from=wheel /wheel /wheel
RUN pip install --no-warn-conflicts /wheel/*.whl 'huggingface-hub>=0.30' 'kubernetes>=31' 'urllib3>=1.26'
# Engines that get the library from this image may run another Python, and lack xxhash.
RUN for python in 3.11 3.12 3.13 3.14; do \
        pip install --only-binary=:all: --python-version=$python --target=/tmp/$python "$(pip freeze | grep ^xxhash==)" && \
        cp /tmp/$python/xxhash/*.so /opt/kuberefit/lib/*/site-packages/xxhash && rm -r /tmp/$python || exit 1; \
    done
USER 65532:65532
CMD ["agent"]
