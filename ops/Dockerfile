# Lazaretto with its examples. Copy your own app to /app in their place, and set CELERY_APP.
FROM python:3.13-slim

# An init process collects the orphans that a crashed unit's subprocesses leave.
RUN apt-get update && apt-get install --yes --no-install-recommends tini && rm -r /var/lib/apt/lists

COPY pyproject.toml README.md /src/
COPY lazaretto /src/lazaretto
RUN pip install --no-cache-dir /src && rm -r /src

RUN useradd --uid 10001 --create-home app
COPY ops/bootstrap.py /ops/
COPY examples /app
ENV PYTHONPATH=/app PYTHONUNBUFFERED=1
USER 10001
WORKDIR /home/app
ENTRYPOINT ["tini", "-s", "--"]
CMD ["celery", "worker", "--disable-prefetch", "--loglevel=INFO"]
