# A non-root image with the `ringleader` command. Build it from the repository root:
#
#   docker build --file deploy/Dockerfile --tag ringleader .

ARG BUILD_IMAGE=rust:1.100-bookworm
ARG RUNTIME_IMAGE=debian:bookworm-slim

FROM ${BUILD_IMAGE} AS build
WORKDIR /src
COPY . .
RUN cargo build --locked --release --package ringleader-cli

FROM ${RUNTIME_IMAGE}
# Without RINGLEADER_TOKEN, a process generates a token in this directory. A volume mounted here inherits
# the directory's owner, so containers that share the volume share the token.
ENV XDG_CONFIG_HOME=/var/lib/ringleader
RUN install -d -o 10001 -g 10001 -m 700 "$XDG_CONFIG_HOME"
COPY --from=build /src/target/release/ringleader /usr/local/bin/
USER 10001:10001
ENTRYPOINT ["ringleader"]
