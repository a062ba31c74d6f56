# CPUs only:   docker compose up -d
# With GPUs:   docker compose --profile gpu up -d skerry-gpu   (needs the NVIDIA Container Toolkit)
# The token:   docker compose exec skerry cat /var/lib/skerry/token
#
# Run one of the two services, not both: each schedules the whole machine.

x-daemon: &daemon
  build: .
  image: skerry
  init: true
  hostname: skerry # the node's name, which must outlast the container
  restart: unless-stopped
  environment:
    - SKERRY_TOKEN
  ports:
    - 127.0.0.1:8750:8750
  # Inside the container no client looks local, but the port above is on loopback only.
  command: [--open-resources]
  volumes:
    - state:/var/lib/skerry
  healthcheck:
    test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8750/healthz')"]
    interval: 10s
    timeout: 5s
    start_period: 20s

services:
  skerry: *daemon

  skerry-gpu:
    <<: *daemon
    profiles: [gpu]
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu, compute, utility]

volumes:
  state:
