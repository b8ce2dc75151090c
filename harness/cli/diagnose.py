"""vllm-harness diagnose"""

import json
import sys
from argparse import Namespace
from pathlib import Path

from harness.analysis.diagnose import diagnosis_of
from harness.core.verdict import Outcome

_EXIT_CODES = {Outcome.PASSED: 0, Outcome.FAILED: 1}


def diagnose(options: Namespace) -> int:
    rules, split = (Path(name) if name else None for name in (options.rules, options.split))
    if options.follow:
        from harness.analysis.follow import follow

        verdict, report = follow(options.logs, rules, options.strict)
    else:
        verdict, report = diagnosis_of(options.logs, rules, split, options.strict)
    # A log can hold any character, and a terminal in another locale cannot.
    text = json.dumps(verdict.as_json(), indent=2) if options.json else report
    print(text.encode(sys.stdout.encoding, "backslashreplace").decode(sys.stdout.encoding))
    return 0 if verdict.expected else _EXIT_CODES.get(verdict.outcome, 3)
