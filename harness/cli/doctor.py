"""vllm-harness doctor"""

from argparse import Namespace
from dataclasses import asdict

from harness.cli import common
from harness.run.preflight import examine
from harness.text import printable


def doctor(options: Namespace) -> int:
    findings = list(examine(common.project(), common.settings(options)))
    is_fit = all(finding.status != "error" for finding in findings)
    if options.json:
        common.print_json({"ok": is_fit, "checks": [asdict(finding) for finding in findings]})
    else:
        for finding in findings:
            print(printable(f"{finding.status:<8}{finding.name:<11}{finding.detail}"))
    return 0 if is_fit else 3
