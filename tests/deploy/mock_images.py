"""Mock base images built from locally installed programs, so that the tests pull no images."""

import io
import re
import shutil
import tarfile
import tempfile

from prerequisites import BINARY
from processes import run_command

# A mock `cargo` that copies the prebuilt binary to the release path, because compiling takes minutes.
MOCK_CARGO_SCRIPT = b"""#!/bin/sh -e
test -f Cargo.lock -a -f cli/Cargo.toml -a ! -e target
install -D /prebuilt target/release/ringleader
"""


def create_base_images(name):
    """Returns the variables that select the images. They and all derived images have the label `name`."""
    shell = {"/bin/sh": shutil.which("sh"), "/bin/install": shutil.which("install")}
    return {
        "BUILD_IMAGE": create_image(
            name, "build", shell | {"/prebuilt": BINARY}, scripts={"/bin/cargo": MOCK_CARGO_SCRIPT}
        ),
        "RUNTIME_IMAGE": create_image(name, "runtime", shell, linked_binaries=[BINARY]),
        "PROMETHEUS_IMAGE": create_image(
            name,
            "prometheus",
            {"/bin/prometheus": shutil.which("prometheus")},
            settings=[
                'ENTRYPOINT ["/bin/prometheus"]',
                'CMD ["--config.file=/etc/prometheus/prometheus.yml", "--storage.tsdb.path=/tmp/data"]',
            ],
        ),
    }


def create_image(name, role, programs, scripts=None, linked_binaries=(), settings=()):
    libraries = re.findall(r"(/\S+) \(0x", run_command("ldd", *programs.values(), *linked_binaries))
    with tempfile.NamedTemporaryFile() as archive:
        with tarfile.open(archive.name, "w", dereference=True) as tar:
            tar.addfile(make_tar_entry("/tmp", mode=0o1777, type=tarfile.DIRTYPE))
            for path, source in (programs | {library: library for library in libraries}).items():
                tar.add(source, path)
            for path, text in (scripts or {}).items():
                tar.addfile(make_tar_entry(path, mode=0o755, size=len(text)), io.BytesIO(text))
        changes = [f"--change={setting}" for setting in [f"LABEL {name}=1", *settings]]
        run_command("docker", "import", *changes, archive.name, f"{name}-{role}")
    return f"{name}-{role}"


def make_tar_entry(path, **fields):
    info = tarfile.TarInfo(path.lstrip("/"))
    for field, value in fields.items():
        setattr(info, field, value)
    return info


def remove_images(name):
    """Removes all containers and images that have the label `name`."""
    if containers := run_command("docker", "ps", "--all", "--quiet", f"--filter=label={name}").split():
        run_command("docker", "rm", "--force", "--volumes", *containers)
    # `docker images` lists only leaf images, and removing one also removes its untagged parents.
    list_command = ["docker", "images", "--quiet", f"--filter=label={name}"]
    for _ in run_command(*list_command).split():
        for newest_image in run_command(*list_command).split()[:1]:
            run_command("docker", "rmi", "--force", newest_image)
