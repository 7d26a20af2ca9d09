"""From a schedule to the loop IR."""
