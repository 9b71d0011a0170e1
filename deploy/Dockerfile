# From the repository's root:
#   docker build -f deploy/Dockerfile -t jetllama:cpu .
#   docker build -f deploy/Dockerfile -t jetllama:tpu --build-arg EXTRAS=[tpu] .
#   docker run -e JETLLAMA_API_KEY -p 8000:8000 -p 9000:9000 jetllama:cpu

FROM python:3.11-slim-bookworm AS build
ARG EXTRAS=""
RUN apt-get update && apt-get install --yes --no-install-recommends g++
WORKDIR /source
COPY pyproject.toml setup.py MANIFEST.in constraints.txt README.md LICENSE ./
COPY jetllama jetllama
RUN python -m venv /opt/jetllama \
    && /opt/jetllama/bin/pip install --no-cache-dir --constraint constraints.txt ".${EXTRAS}"

FROM python:3.11-slim-bookworm
COPY --from=build /opt/jetllama /opt/jetllama
RUN useradd --uid 1000 --create-home jetllama && install -d -o jetllama /cache
# Downloads and compiled programs go under /cache. Mount a volume there to keep them.
ENV PATH=/opt/jetllama/bin:$PATH XDG_CACHE_HOME=/cache
USER 1000
EXPOSE 8000 9000
# On every interface, it needs a key or --allow_anonymous.
ENTRYPOINT ["jetllama", "serve", "--host=0.0.0.0"]
