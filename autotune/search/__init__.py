"""The search for one computation's schedule: what to try next, what leads, and when to stop."""
