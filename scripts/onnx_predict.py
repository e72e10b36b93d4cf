"""scripts/transformers_predict.py with ONNX Runtime in int8 instead of PyTorch.

    python scripts/onnx_predict.py MODEL.onnx SUPPORT_DIR QUERY_DIR

The first run creates MODEL.onnx, which requires torch, transformers and onnx.
"""

import os
import sys
import tempfile
from pathlib import Path

import numpy as np

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read at import
import onnxruntime
from transformers_predict import MODEL_NAME, Embedder, embed_in_batches, print_predictions


def export_quantized_model(path: Path) -> None:
    import torch
    from onnxruntime.quantization import quantize_dynamic
    from transformers import Dinov2Model

    model = Dinov2Model.from_pretrained(MODEL_NAME, local_files_only=True).eval()
    signature = {"input_names": ["x"], "output_names": ["tokens", "pooled"], "dynamic_axes": {"x": [0]}}
    with tempfile.NamedTemporaryFile(suffix=".onnx") as float_file:
        torch.onnx.export(model, (torch.zeros(2, 3, 224, 224),), float_file.name, dynamo=False, **signature)
        quantize_dynamic(float_file.name, path, ["MatMul"], per_channel=True)


def load_embedder(path: Path) -> Embedder:
    if not path.exists():
        export_quantized_model(path)
    session = onnxruntime.InferenceSession(path)

    def embed_batch(images: np.ndarray) -> np.ndarray:
        return session.run(["pooled"], {"x": images})[0]

    return lambda paths: embed_in_batches(embed_batch, paths)


if __name__ == "__main__":
    print_predictions(load_embedder(Path(sys.argv[1])), *sys.argv[2:])
