"""From a case's recording to the run's quarantine."""

from pathlib import Path

from harness.judge.gpus import hardware_events
from harness.record.format import MANIFEST
from harness.record.reader import Recording
from harness.schedule.quarantine import Failed, Quarantine


def set_aside_failed_gpus(folder: Path, quarantine: Quarantine) -> None:
    """An event that names no GPU takes all of the case's."""
    for launch in (Recording(file.parent) for file in folder.glob(f"**/{MANIFEST}")):
        for event, reason in hardware_events(launch):
            uuids = [gpu["uuid"] for gpu in launch.manifest["gpus"]]
            hosts = [node.get("host") for node in launch.manifest["nodes"]]
            for place, uuid in enumerate(uuids):
                if event.fields["gpu"] in (uuid, None):
                    quarantine.add(uuid, Failed(reason, hosts[place * len(hosts) // len(uuids)]))
