import importlib.util
import os

if not os.environ.get("TENSORSCHED_REQUIRE_TOOLS"):
    if importlib.util.find_spec("onnx") is None:
        collect_ignore_glob = ["test_*.py"]
    elif importlib.util.find_spec("onnxruntime") is None:
        collect_ignore_glob = ["test_against_*.py"]
