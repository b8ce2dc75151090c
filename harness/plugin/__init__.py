"""The pytest plugin."""

pytest_plugins = ["harness.plugin.hooks", "harness.plugin.fixture"]
