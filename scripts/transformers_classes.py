"""A baseline for `fsljax predict --classes`, written with transformers.

    python scripts/transformers_classes.py NAME,NAME QUERY_DIR

It decodes JPEG files at reduced size in a thread pool, and computes in bfloat16 if the processor supports it.
"""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps
from tokenizers import Tokenizer
from transformers import SiglipModel

MODEL_NAME = "google/siglip-base-patch16-224"
BATCH_SIZE = 8


def load_image(path: Path) -> np.ndarray:
    """Returns a normalised image of shape [3, 224, 224]."""
    image = Image.open(path)
    image.draft(None, (336, 336))
    pixels = np.asarray(ImageOps.exif_transpose(image).convert("RGB").resize((224, 224), Image.Resampling.BICUBIC))
    return (pixels / np.float32(127.5) - 1).transpose(2, 0, 1)


@torch.inference_mode()
def print_predictions(classes: str, query_directory: str) -> None:
    names = classes.split(",")
    paths = sorted(Path(query_directory).iterdir())
    # Not imported from transformers_predict, whose import of scikit-learn would count against this baseline.
    device = "cuda" if torch.cuda.is_available() else "cpu"
    dtype = torch.bfloat16 if device == "cuda" or torch.cpu._is_avx512_bf16_supported() else torch.float32
    model = SiglipModel.from_pretrained(MODEL_NAME, dtype=dtype, local_files_only=True).to(device)
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL_NAME, "tokenizer.json", local_files_only=True))
    tokenizer.enable_padding(length=64, pad_id=tokenizer.token_to_id("</s>"), pad_token="</s>")
    tokens = torch.tensor([tokenizer.encode(f"a photo of {name}.").ids for name in names])
    text_features = torch.nn.functional.normalize(model.text_model(tokens.to(device)).pooler_output)
    with ThreadPoolExecutor(2) as pool:
        images = pool.map(load_image, paths)
        for start in range(0, len(paths), BATCH_SIZE):
            batch_paths = paths[start : start + BATCH_SIZE]
            batch = torch.from_numpy(np.stack([next(images) for _ in batch_paths])).to(device, dtype)
            labels = (model.vision_model(batch).pooler_output @ text_features.T).argmax(dim=1).tolist()
            for path, label in zip(batch_paths, labels, strict=True):
                print(path, names[label])


if __name__ == "__main__":
    print_predictions(*sys.argv[1:])
