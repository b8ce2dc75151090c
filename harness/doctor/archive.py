"""The recordings of `doctor --gpu-test` as one zip file, which is fit to be made public."""

import json
import zipfile
from pathlib import Path

from harness.record.format import DUMPS, MANIFEST, Manifest
from harness.record.redaction import Redactor
from harness.run.environment import masker_for
from harness.run.manifest import made_by

CHECKS = "doctor.json"


def write_archive(file: Path, results: Path | None, checks: object) -> None:
    """`results` is the run's folder, if anything ran."""
    texts = {CHECKS: json.dumps(checks, indent=2)} | (_texts_in(results) if results else {})
    manifests: list[Manifest] = [
        json.loads(text) for name, text in texts.items() if Path(name).name == MANIFEST
    ]
    packages = [manifest.get("target", {}).get("packages", {}) for manifest in manifests]
    versions = {version.partition("+")[0] for own in packages for version in own.values()}
    redactor = Redactor(masker_for(), [], versions)
    maker = made_by()
    for kind, name in (("user", maker["user"]), ("host", maker["host"])):
        redactor.know(kind, name)
        redactor.know(kind, name.partition(".")[0])
    for text in texts.values():
        redactor.learn(text)
    with zipfile.ZipFile(file, "x", zipfile.ZIP_DEFLATED) as packed:
        for name, text in texts.items():
            packed.writestr(name, redactor.text(text))


def _texts_in(results: Path) -> dict[str, str]:
    """Core dumps are large and cannot be redacted, so only cuda-gdb's reading of them is taken."""
    files = (file for file in sorted(results.rglob("*")) if file.is_file())
    return {
        str(file.relative_to(results)): file.read_bytes().decode(errors="replace")
        for file in files
        if file.parent.name != DUMPS or file.suffix == ".txt"
    }
