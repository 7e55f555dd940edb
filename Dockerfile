# `make image` builds this. Within each stage, what changes least comes first.
ARG BASE=debian:bookworm-slim

FROM ${BASE} AS runtime
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        ca-certificates gh libseccomp2 python3 python3-bpfcc tini \
    && apt-get clean \
    && rm -rf /var/lib/apt/lists/*

FROM runtime AS toolchain
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        gcc libc6-dev python3-pip python3-venv
WORKDIR /source

FROM toolchain AS libraries
# The pattern makes the builder's own CA bundle optional. It stays in this stage.
COPY pyproject.toml ca-bundle.cr[t] ./
RUN python3 -c 'import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"], sep="\n")' >requirements.txt \
    && if [ -f ca-bundle.crt ]; then export PIP_CERT=/source/ca-bundle.crt; fi \
    && python3 -m venv --without-pip /opt/faultbox/venv \
    && pip --python /opt/faultbox/venv/bin/python install --no-cache-dir -r requirements.txt \
    && echo /opt/faultbox/app >"$(echo /opt/faultbox/venv/lib/python3*)/site-packages/faultbox.pth"

FROM toolchain AS shim
COPY scripts/build_shim.py scripts/
COPY faultbox/model/families.py faultbox/model/
COPY faultbox/linux/shim faultbox/linux/shim
RUN python3 scripts/build_shim.py /out/usr/local/bin/faultbox-shim \
    && install -D -t /out/opt/faultbox/app/faultbox/linux /out/usr/local/bin/faultbox-shim

FROM toolchain AS application
COPY . ./
RUN mkdir -p /out/opt/faultbox/app /out/usr/local/bin /out/examples \
    && cp -R faultbox bpf image /out/opt/faultbox/app \
    && cp -R examples/demo /out/examples \
    && install image/faultbox /out/usr/local/bin \
    && python3 -m compileall -q -j0 -s /out -p / --invalidation-mode checked-hash /out/opt \
    && chmod -R a+rX,go-w /out

FROM runtime
LABEL org.opencontainers.image.title="Faultbox" \
    org.opencontainers.image.description="Fault injection and determinism testing for real Linux services"
# Without the last, a Python service would leave root's __pycache__ in the mounted folder.
ENV LANG=C.UTF-8 XDG_CACHE_HOME=/var/cache PYTHONDONTWRITEBYTECODE=1
WORKDIR /workspace
VOLUME /run/faultbox
ENTRYPOINT ["faultbox"]
CMD ["test"]
COPY --from=libraries /opt/faultbox/venv /opt/faultbox/venv
COPY --from=shim /out /
COPY --from=application /out /
