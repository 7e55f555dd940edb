ARG BASE=debian:bookworm-slim
FROM ${BASE}
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends postgresql-15 \
    && apt-get clean \
    && rm -rf /var/lib/apt/lists/*
USER postgres
ENV PATH=/usr/lib/postgresql/15/bin:$PATH PGDATA=/var/lib/postgresql/data
RUN echo example >/tmp/password \
    && initdb --no-sync --encoding=UTF8 --auth=scram-sha-256 --pwfile=/tmp/password \
    && echo "host all all samenet scram-sha-256" >>"$PGDATA/pg_hba.conf"
STOPSIGNAL SIGINT
CMD ["postgres", "-c", "listen_addresses=*"]
