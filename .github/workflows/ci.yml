name: CI
on: [push, pull_request]
permissions:
  contents: read
jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    # A privileged Debian container, because the tests create network namespaces and install Debian packages.
    container:
      image: rust:1.100-bookworm
      options: --privileged --init --volume /var/run/docker.sock:/var/run/docker.sock
    steps:
      - uses: actions/checkout@v4
      - run: rustup component add clippy rustfmt
      - run: .ci/run
