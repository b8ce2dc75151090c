"""The checks, and the judge that turns their problems into a verdict. Start at judge.py."""
