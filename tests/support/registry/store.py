"""Puts images into the storage of Debian's docker-registry, as a push would."""

import gzip
import hashlib
import json
import pathlib
import platform

OCI = "application/vnd.oci.image."
ARCHITECTURE = {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()]


def digest(data):
    return "sha256:" + hashlib.sha256(data).hexdigest()


def write(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)


def blob_file(folder, name):
    return pathlib.Path(folder, "docker/registry/v2/blobs/sha256", name[7:9], name[7:], "data")


class Repository:
    def __init__(self, folder, name):
        self.folder = folder
        self.name, self.tag = name.split(":")

    def link(self, place, name):
        write(pathlib.Path(self.folder, "docker/registry/v2/repositories", self.name, place, "link"), name.encode())

    def blob(self, data, kind, place="_layers"):
        name = digest(data)
        write(blob_file(self.folder, name), data)
        self.link(f"{place}/sha256/{name[7:]}", name)
        return {"mediaType": OCI + kind, "digest": name, "size": len(data)}

    def manifest(self, kind, **fields):
        data = json.dumps({"schemaVersion": 2, "mediaType": OCI + kind, **fields}).encode()
        descriptor = self.blob(data, kind, "_manifests/revisions")
        self.link(f"_manifests/tags/{self.tag}/current", descriptor["digest"])
        return descriptor

    def image(self, settings, archives):
        tars = [pathlib.Path(it).read_bytes() for it in archives]
        rootfs = {"type": "layers", "diff_ids": [digest(it) for it in tars]}
        config = {"os": "linux", "architecture": ARCHITECTURE, "config": settings, "rootfs": rootfs}
        parts = {
            "config": self.blob(json.dumps(config).encode(), "config.v1+json"),
            "layers": [self.blob(gzip.compress(it, 6, mtime=0), "layer.v1.tar+gzip") for it in tars],
        }
        return {"manifest": self.manifest("manifest.v1+json", **parts), **parts}

    def index(self, entries):
        return {"manifest": self.manifest("index.v1+json", manifests=entries)}
