FROM docker.io/library/python:3.12-slim
RUN useradd --create-home agent && install -d -o agent /app
WORKDIR /app
COPY --chown=agent slug.py .
