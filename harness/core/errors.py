"""Reasons not to run, each of which has its own exit code. None of them is vLLM's fault."""


class UsageError(Exception):
    """An option, a setting or a scenario file is wrong."""


class WouldNotStart(UsageError):
    """vLLM is certain to refuse the case as it is written. A search calls that untestable."""


class ModelRulesOut(WouldNotStart):
    """The model's config.json shows that the scenario cannot work."""


class MachineError(Exception):
    """This machine, or something that it depends on, is at fault."""


class UnavailableError(MachineError):
    """An image or a wheel does not exist, so another form of the same vLLM may be tried."""


class CannotRunHere(Exception):
    """The case is sound, but this device, machine or vLLM cannot run it."""
