# One image for Dataflow's workers and for the Flex Template's launcher, with no TensorFlow.
# Build it from the repository's root. Whatever submits a job needs this Python and this Beam.
ARG BEAM_VERSION=2.78.0
FROM apache/beam_python3.11_sdk:${BEAM_VERSION} AS beam
FROM gcr.io/dataflow-templates-base/python311-template-launcher-base:latest AS launcher

FROM python:3.11-slim
ARG BEAM_VERSION
COPY --from=beam /opt/apache/beam /opt/apache/beam
COPY --from=launcher /opt/google/dataflow/python_template_launcher /opt/google/dataflow/python_template_launcher

WORKDIR /voxshard
COPY pipelines/dataflow/requirements.txt ./
RUN pip install --no-cache-dir "apache-beam[gcp,aws]==${BEAM_VERSION}" --requirement requirements.txt
COPY pyproject.toml README.md LICENSE ./
COPY prep prep
COPY train train
COPY pipelines pipelines
RUN pip install --no-cache-dir --no-deps .

ENV FLEX_TEMPLATE_PYTHON_PY_FILE=/voxshard/pipelines/dataflow/template.py
# Workers start here. Dataflow starts the launcher by its path.
ENTRYPOINT ["/opt/apache/beam/boot"]
