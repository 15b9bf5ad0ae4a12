# The slim install with the extra [serve]. Build it from the repository's root:
#   docker build --file pipelines/serve/Dockerfile --tag voxshard-serve .
FROM python:3.12-slim AS build
WORKDIR /source
COPY voxshard.py ./
COPY prep prep
COPY train train
COPY pipelines pipelines
RUN python -m venv /opt/voxshard && /opt/voxshard/bin/pip install --no-cache-dir './pipelines/slim[serve]'

FROM python:3.12-slim
COPY --from=build /opt/voxshard /opt/voxshard
RUN useradd --create-home --uid 10001 voxshard && install --directory --owner voxshard --mode 700 /spool
USER voxshard
ENV PATH=/opt/voxshard/bin:$PATH
VOLUME /spool
EXPOSE 8000 11112
HEALTHCHECK --start-period=60s \
    CMD ["python", "-c", "import urllib.request as web; web.urlopen('http://127.0.0.1:8000/health')"]
ENTRYPOINT ["voxshard", "serve", "--model", "/model", "--spool", "/spool", "--host", "0.0.0.0"]
