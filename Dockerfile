# One image for the CLI, the Prefect server and worker, and the Ray nodes: Ray needs the same Python on all.
FROM python:3.12-slim-bookworm AS base


FROM base AS build
RUN pip install --no-cache-dir uv==0.14.0
ENV UV_PROJECT_ENVIRONMENT=/opt/venv \
    UV_COMPILE_BYTECODE=1 \
    UV_NO_CACHE=1 \
    UV_PYTHON_DOWNLOADS=never
# Any of azure, czi, embed and gcs, separated by spaces.
ARG EXTRAS="czi"
WORKDIR /src
COPY pyproject.toml uv.lock ./
RUN uv sync --locked --no-default-groups $(for extra in $EXTRAS; do echo "--extra=$extra"; done) --no-install-project
COPY README.md ./
COPY stainops stainops
RUN uv sync --locked --no-default-groups $(for extra in $EXTRAS; do echo "--extra=$extra"; done) --no-editable


FROM base
# Created here so that a volume mounted on it belongs to the user.
RUN useradd --uid 10001 --create-home stainops && install -d -o stainops /home/stainops/.prefect
COPY --from=build /opt/venv /opt/venv
COPY infra/ray_bootstrap_config.yaml /home/stainops/
WORKDIR /app
COPY flows flows
COPY infra/prefect.yaml infra/

# The packages are read-only, so what would be written beside them goes to the home folder.
ENV PATH=/opt/venv/bin:$PATH \
    HOME=/home/stainops \
    NUMBA_CACHE_DIR=/home/stainops/.cache/numba \
    PREFECT_SERVER_UI_STATIC_DIRECTORY=/home/stainops/.cache/prefect-ui
# Nothing reports home.
ENV DO_NOT_TRACK=1 \
    PREFECT_SERVER_ANALYTICS_ENABLED=false \
    RAY_USAGE_STATS_ENABLED=0
# What stainops.engine.cluster gives the workers of an embedded cluster.
ENV OMP_NUM_THREADS=1 \
    OPENBLAS_NUM_THREADS=1 \
    MALLOC_ARENA_MAX=1 \
    MALLOC_TRIM_THRESHOLD_=536870912 \
    MALLOC_MMAP_THRESHOLD_=33554432

USER 10001
CMD ["stainops", "--help"]
