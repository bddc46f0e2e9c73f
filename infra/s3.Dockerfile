# MinIO's published images cannot be relied on, so this takes conda-forge's build: one static executable.
FROM mambaorg/micromamba:2 AS build
RUN micromamba create --yes --prefix /tmp/minio --override-channels --channel conda-forge minio-server=2025.01.20.14.49.07


FROM debian:bookworm-slim
RUN useradd --uid 10001 --create-home minio && install -d -o minio /data
COPY --from=build /tmp/minio/bin/minio /usr/local/bin/
ENV MINIO_UPDATE=off \
    MINIO_CALLHOME_ENABLE=off \
    MINIO_BROWSER=off
USER 10001
