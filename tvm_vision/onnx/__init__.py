"""Our operators as ONNX nodes, and running them in onnxruntime."""
