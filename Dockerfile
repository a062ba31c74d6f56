FROM python:3.12-slim AS build
WORKDIR /source
COPY . .
RUN python -m venv /opt/skerry \
    && /opt/skerry/bin/pip install --no-cache-dir --constraint requirements.lock .

FROM python:3.12-slim
RUN apt-get update \
    && apt-get install -y --no-install-recommends hwloc-nox \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 10001 skerry \
    && install -d -o skerry -g skerry -m 0700 /var/lib/skerry /var/lib/skerry-join
COPY --from=build /opt/skerry /opt/skerry
COPY examples /opt/skerry/examples
ENV PATH=/opt/skerry/bin:$PATH
USER skerry
WORKDIR /home/skerry
VOLUME /var/lib/skerry
EXPOSE 8750 8751
HEALTHCHECK --interval=10s --timeout=5s --start-period=20s \
    CMD ["python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:8750/healthz')"]
ENTRYPOINT ["skerry", "serve", "--state", "/var/lib/skerry", "--listen", "0.0.0.0:8750", "--allow-plain-http"]
