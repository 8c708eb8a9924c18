# Lazaretto with its examples. Copy your own app to /app in their place, and set CELERY_APP.
FROM python:3.13-slim

COPY pyproject.toml README.md /src/
COPY lazaretto /src/lazaretto
RUN pip install --no-cache-dir /src && rm -r /src

RUN useradd --uid 10001 --create-home app
COPY ops/bootstrap.py /ops/
COPY examples /app
ENV PYTHONPATH=/app PYTHONUNBUFFERED=1
USER 10001
WORKDIR /home/app
CMD ["celery", "worker", "--disable-prefetch", "--loglevel=INFO"]
