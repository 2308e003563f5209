# From the checkout's root: docker build -f infra/Dockerfile -t runfold .
# One image serves every command: worker (the default), relay, doctor, topics.
FROM python:3.12-slim AS build
RUN pip install --no-cache-dir uv
ENV UV_PROJECT_ENVIRONMENT=/opt/runfold UV_COMPILE_BYTECODE=1 UV_LINK_MODE=copy UV_PYTHON_DOWNLOADS=never
WORKDIR /source
COPY pyproject.toml uv.lock ./
RUN uv sync --frozen --no-default-groups --extra server --no-install-project
COPY . .
RUN uv sync --frozen --no-default-groups --extra server --no-editable

FROM python:3.12-slim
RUN useradd --uid 10001 --create-home --home-dir /var/lib/runfold runfold
COPY --from=build /opt/runfold /opt/runfold
ENV PATH=/opt/runfold/bin:$PATH PYTHONUNBUFFERED=1 RUNFOLD_DIR=/var/lib/runfold/ledger
USER 10001
WORKDIR /var/lib/runfold
ENTRYPOINT ["runfold"]
CMD ["worker"]
