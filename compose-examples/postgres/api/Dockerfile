ARG BASE=debian:bookworm-slim
FROM ${BASE}
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        python3 python3-psycopg python3-redis \
    && apt-get clean \
    && rm -rf /var/lib/apt/lists/*
USER nobody
CMD ["python3", "/app/stock.py"]
COPY stock.py /app/
