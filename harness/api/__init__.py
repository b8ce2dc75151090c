"""The functions and classes that the package exports."""

from harness.api.result import NotPassed as NotPassed
from harness.api.result import Result as Result
from harness.api.result import RootCause as RootCause
from harness.api.running import Server as Server
from harness.api.running import diagnose as diagnose
from harness.api.running import run_scenario as run_scenario
from harness.api.running import serve as serve
from harness.core.errors import MachineError as MachineError
from harness.core.errors import UsageError as UsageError
