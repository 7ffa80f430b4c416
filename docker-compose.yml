# A demo cluster: a coordinator, four workers and Prometheus.
#
#   docker compose up                      # status page: http://localhost:29701
#   docker compose --profile grafana up    # also a dashboard: http://localhost:3000
#
# No service requires authentication, so all ports are published on loopback only.

x-hardened: &hardened
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-ringleader: &ringleader
  <<: *hardened
  build:
    context: .
    dockerfile: deploy/Dockerfile
    # These build arguments come from the environment if set, otherwise from the Dockerfile's defaults.
    args: [BUILD_IMAGE, RUNTIME_IMAGE]
  read_only: true
  # The first process to start generates the token in this volume.
  volumes: ["token:/var/lib/ringleader"]

services:
  coordinator:
    <<: *ringleader
    command: coordinator --http :29701
    ports: ["127.0.0.1:${STATUS_PORT:-29701}:29701"]

  worker:
    <<: *ringleader
    command: worker --world-size 2:64 --pause 100ms
    environment:
      RINGLEADER_COORDINATOR: coordinator
      RINGLEADER_JOB: demo
    depends_on: [coordinator]
    deploy:
      replicas: 4

  prometheus:
    <<: *hardened
    image: ${PROMETHEUS_IMAGE:-prom/prometheus:v3.5.0}
    user: "65534:65534"
    volumes:
      - ./deploy/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./deploy/alerts.yml:/etc/prometheus/alerts.yml:ro
    ports: ["127.0.0.1:${PROMETHEUS_PORT:-9090}:9090"]

  grafana:
    <<: *hardened
    profiles: [grafana]
    image: ${GRAFANA_IMAGE:-grafana/grafana:12.1.0}
    user: "472"
    # Anonymous read-only access with login disabled, so there is no default password.
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_BASIC_ENABLED: "false"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/ringleader.json
    volumes:
      - ./deploy/grafana/provisioning:/etc/grafana/provisioning:ro
      - ./deploy/grafana/dashboards:/etc/grafana/dashboards:ro
    ports: ["127.0.0.1:${GRAFANA_PORT:-3000}:3000"]
    depends_on: [prometheus]

volumes:
  token:
