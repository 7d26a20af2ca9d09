"""Real models against ONNX Runtime, PyTorch and Inductor."""
