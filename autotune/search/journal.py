"""Writes each measurement to the log as soon as it is known."""

import json
import os
import warnings
from collections import deque
from typing import Any

from autotune.measure import Outcome
from autotune.search.space import Candidate
from tensorsched import records
from tensorsched.errors import Error
from tensorsched.language import serial
from tensorsched.language.definition import Computation
from tensorsched.target import Target

_MESSAGE_CHARACTERS = 500


class Journal:
    """A log that the caller named must be writable at the start. Later faults only warn."""

    def __init__(self, computation: Computation, target: Target, log: records.Log) -> None:
        self._target, self._computation = target, serial.to_json(computation)
        self._run = os.urandom(6).hex()
        self._path = records.destination(log)
        self._unwritten: deque[records.Record] = deque()
        self._warned = False
        try:
            if self._path:
                records.append(self._path, [])
        except Error as error:
            if log is not None:
                raise
            self._warn(error)

    def write(self, candidate: Candidate, outcome: Outcome, **fields: Any) -> None:
        if self._path is None:
            return
        record = records.Record.on(
            self._target,
            computation=self._computation,
            trace=json.loads(candidate.trace),
            knobs=candidate.values,
            status=outcome.status,
            times=[float(f"{seconds:.5g}") for seconds in outcome.times],
            message=outcome.message[:_MESSAGE_CHARACTERS],
            run=self._run,
            **fields,
        )
        self._unwritten.append(record)
        try:
            while self._unwritten:  # A disk that was full may have room again.
                records.append(self._path, [self._unwritten[0]])
                self._unwritten.popleft()
        except Error as error:
            if not isinstance(error.__cause__, OSError):  # The record itself is bad, so drop it.
                self._unwritten.popleft()
            self._warn(error)

    def _warn(self, error: Error) -> None:
        if not self._warned:
            self._warned = True
            message = f"{error} Tuning goes on, and its records are written when they can be."
            warnings.warn(message, records.LogWarning, stacklevel=3)
