"""Streams whose work is done only when something waits for it, and then only what that needs."""

import itertools

_captures = itertools.count(1)


class Work:
    def __init__(self, action, after):
        self.action, self.after, self.is_done = action, [each for each in after if each], False

    def finish(self):
        """It and all that it waits for, with no recursion, since chains grow long."""
        stack = [self]
        while stack:
            if waiting := [each for each in stack[-1].after if not each.is_done]:
                stack += waiting
            elif not (work := stack.pop()).is_done:
                action, work.action, work.after, work.is_done = work.action, None, (), True
                if action:
                    action()


class Stream:
    def __init__(self, is_blocking):
        self.is_blocking, self.last, self.capture = is_blocking, None, None

    def add(self, action, after=()):
        self.last = Work(action, [self.last, *after])
        return self.last

    def finish(self):
        if self.last:
            self.last.finish()


class Capture:
    """The actions of all its streams, in the order of their submission."""

    def __init__(self):
        self.number, self.actions, self.is_spoilt = next(_captures), [], False
