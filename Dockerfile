# Any glibc base with Python 3.11 or newer, its venv module, and useradd.
ARG BASE_IMAGE=python:3.11-slim

FROM ${BASE_IMAGE} AS build
RUN python3 -m venv /opt/trainshape
WORKDIR /source
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY migrations migrations
COPY service service
# The optional secret is a pip.conf for a private index. It stays out of every layer.
RUN --mount=type=secret,id=pip,target=/etc/pip.conf \
    /opt/trainshape/bin/pip install --no-cache-dir --constraint constraints.txt '.[otel]' \
    && /opt/trainshape/bin/pip uninstall --yes pip setuptools

FROM ${BASE_IMAGE}
RUN groupadd --gid 10001 trainshape \
    && useradd --uid 10001 --gid 10001 --no-log-init --home-dir /var/lib/trainshape \
        --shell /usr/sbin/nologin trainshape \
    && install --directory --owner 10001 --group 10001 /var/lib/trainshape
COPY --from=build /opt/trainshape /opt/trainshape
# On this address the server refuses to start without tokens, JWTs or --insecure.
ENV TRAINSHAPE_LISTEN=0.0.0.0:50051 \
    PATH=/opt/trainshape/bin:$PATH
# A number, so that Kubernetes can verify runAsNonRoot.
USER 10001:10001
# The default database, a SQLite file, is made here.
WORKDIR /var/lib/trainshape
EXPOSE 50051
HEALTHCHECK --interval=15s --timeout=10s --start-period=30s CMD ["trainshape", "health"]
ENTRYPOINT ["trainshape"]
CMD ["serve"]
