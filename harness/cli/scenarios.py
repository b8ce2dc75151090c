"""vllm-harness list, and vllm-harness validate"""

from argparse import Namespace
from collections import Counter
from collections.abc import Sequence

from harness.analysis.reports.attempt import layout_of
from harness.cli import common
from harness.core.compat.options import unknown_flags
from harness.core.text import counted, printable, progress
from harness.run.environment import masker_for
from harness.run.manifest import describe_topology
from harness.scenario.cases import Case
from harness.scenario.catalogue import select_cases


def list_cases(options: Namespace) -> int:
    cases = select_cases(common.project(), options.scenarios)
    if options.json:
        return _print_resolved(cases)
    width = max((len(case.id) for case in cases), default=0)
    for case in cases:
        scenario = case.scenario
        description = " ".join(masker_for(scenario).text(scenario.description).split())
        sizes = describe_topology(scenario.parallel.topology)
        layout = layout_of({"scenario": scenario.model_dump(mode="json"), "topology": sizes})
        row = f"{case.id:<{width}}  {layout:<22}  {description}"
        print(printable(row.rstrip()))
    return 0


def validate(options: Namespace) -> int:
    cases = select_cases(common.project(), options.scenarios)
    # No mistake yet, since the vLLM that runs the case may be newer than this harness.
    warnings = (
        f"{case.file}: warning: {cause}"
        for case in cases
        for cause in unknown_flags(case.scenario.flags, case.scenario.plugin_flags)
    )
    for warning in dict.fromkeys(warnings):
        progress(warning)
    for file, base in {case.file: case.base for case in cases if case.base}.items():
        for what, notes in (("assumed", base["assumed"]), ("left out", base["left_out"])):
            for note in notes:
                progress(f"{file}: {what}: {note}")
    if options.json:
        return _print_resolved(cases)
    for file, count in Counter(case.file for case in cases).items():
        print(printable(f"{file}: valid, {counted(count, 'case')}"))
    return 0


def _print_resolved(cases: Sequence[Case]) -> int:
    common.print_json(
        [
            {"case": case.id, "marks": case.marks}
            | masker_for(case.scenario).value(case.scenario.model_dump(mode="json"))
            for case in cases
        ]
    )
    return 0
