"""From a recording or a log to a verdict, and the verdict as text. It launches nothing."""
