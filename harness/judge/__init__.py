"""From a recording to a verdict. Nothing here launches anything."""
