# One image for Dataflow's workers and for the Flex Template's launcher, with no TensorFlow.
# Whatever submits a job needs the image's Python and Beam, so `python -m pipelines.dataflow` puts
# its own versions into the next two lines. By hand, build from the repository's root with --build-arg.
ARG PYTHON_VERSION=3.11
ARG BEAM_VERSION=2.79.0
FROM apache/beam_python${PYTHON_VERSION}_sdk:${BEAM_VERSION} AS beam
FROM gcr.io/dataflow-templates-base/python311-template-launcher-base:latest AS launcher

FROM python:${PYTHON_VERSION}-slim
ARG BEAM_VERSION
COPY --from=beam /opt/apache/beam /opt/apache/beam
COPY --from=launcher /opt/google/dataflow/python_template_launcher /opt/google/dataflow/python_template_launcher

WORKDIR /voxshard
COPY pipelines/dataflow/requirements.txt ./
RUN pip install --no-cache-dir "apache-beam[gcp]==${BEAM_VERSION}" "gcsfs>=2026.12" "s3fs>=2026.9" \
    --requirement requirements.txt
COPY pyproject.toml README.md LICENSE voxshard.py ./
COPY prep prep
COPY train train
COPY pipelines pipelines
RUN pip install --no-cache-dir --no-deps .

ENV FLEX_TEMPLATE_PYTHON_PY_FILE=/voxshard/pipelines/dataflow/template.py
# Workers start here. Dataflow starts the launcher by its path.
ENTRYPOINT ["/opt/apache/beam/boot"]
