"""A reproducible multi-GPU regression harness for vLLM.

The public surface is the command line, the pytest options and the documented file formats.
Every module of this package is private.
"""

__all__: list[str] = []
