FROM python:3.11-slim AS build
WORKDIR /source
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY src src
RUN python -m venv /opt/laggard && /opt/laggard/bin/pip install --no-cache-dir -c constraints.txt .

FROM python:3.11-slim
COPY --from=build /opt/laggard /opt/laggard
# A new named volume takes the owner of the folder that it is mounted on.
RUN groupadd --gid 10001 laggard \
    && useradd --uid 10001 --gid 10001 --create-home laggard \
    && install -d -o laggard -g laggard /data /secrets
ENV PATH=/opt/laggard/bin:$PATH PYTHONUNBUFFERED=1
USER 10001:10001
WORKDIR /data
ENTRYPOINT ["laggard"]
CMD ["--help"]
