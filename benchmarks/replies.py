"""A worker's end of `process.py`. It imports little, so that a worker can time its own start."""

import json
import os
import sys
import traceback


def serve(server: object) -> None:
    # Whatever a library prints must not land among the replies.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    for line in sys.stdin:
        request, arguments = json.loads(line)
        try:
            reply = getattr(server, request)(**arguments)
        except Exception as error:  # One failure must not end a run over many cases.
            reply = {"error": f"{type(error).__name__}: {error}", "trace": traceback.format_exc()}
        print(json.dumps(reply), file=replies, flush=True)
