"""Tuning records for people: as summaries, as scripts and as a web page."""
