"""Hub models for tests: real ones, and tiny transformers models with random weights."""

import json
import os

import pytest
import tokenizers

import fsljax

_BLOCKS = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
_VIT = _BLOCKS | {"intermediate_size": 12, "image_size": 32, "patch_size": 8}
_DINOV2 = _BLOCKS | {"image_size": 56, "patch_size": 8}  # its position embeddings are resized for 32 px
_SIGLIP_TEXT = _BLOCKS | {"intermediate_size": 16, "vocab_size": 8, "max_position_embeddings": 6}
_UNCROPPED = {"size": {"height": 32, "width": 32}}
_CROPPED = {"size": {"shortest_edge": 36}, "crop_size": {"height": 32, "width": 32}}
# (model_type, config, prefix of the processor's class name, processor config)
REFERENCE_MODELS = {
    "siglip": ("siglip", {"vision_config": _VIT, "text_config": _SIGLIP_TEXT}, "Siglip", _UNCROPPED),
    "registers": ("dinov2_with_registers", _DINOV2 | {"num_register_tokens": 4}, "Bit", _CROPPED),
    "swiglu": ("dinov2", _DINOV2 | {"use_swiglu_ffn": True}, "Bit", _CROPPED),
    "convnext": (
        "convnext",
        {"hidden_sizes": [4, 6], "depths": [1, 1], "num_stages": 2},
        "ConvNext",
        {"size": {"shortest_edge": 32}},
    ),
    "vit": ("vit", _VIT, "ViT", _UNCROPPED),
    "resnet": ("resnet", {"embedding_size": 4, "hidden_sizes": [16, 24], "depths": [1, 2]}, "ViT", {"size": 224}),
}


def load_hub_model(name):
    """Skip the test if the model cannot be downloaded, except in CI."""
    try:
        return fsljax.load(name)
    except fsljax.UserError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(str(error))


def write_tokenizer(directory):
    """Write a word-level tokenizer with SigLIP's special tokens, and return its vocabulary."""
    vocabulary = {word: index for index, word in enumerate(("<unk>", "</s>", "a", "photo", "of", "cat", "dog", "acdc"))}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="<unk>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 1)])
    tokenizer.save(str(directory / "tokenizer.json"))
    (directory / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "SiglipTokenizer"}))
    return vocabulary


def write_reference_model(name, directory, seed=0):
    """Save `REFERENCE_MODELS[name]` with random weights in `directory`, and return the model and its processor."""
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    model_type, config, processor_name, processor_config = REFERENCE_MODELS[name]
    torch.manual_seed(seed)
    reference = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(model_type, **config)).eval()
    # The default initialization has many zeros and ones, which would hide swapped keys.
    for key, tensor in reference.state_dict().items():
        if tensor.is_floating_point():
            tensor.uniform_(0.5, 1.5) if key.endswith("running_var") else tensor.normal_(0, 0.4)
    reference.save_pretrained(directory)
    processor = getattr(transformers, f"{processor_name}ImageProcessorPil")(**processor_config)
    processor.save_pretrained(directory)
    return reference, processor


def compute_reference_features(reference, pixel_values, **options):
    """Return the pooled features of a transformers model."""
    tower = getattr(reference, "vision_model", reference)
    outputs = tower(pixel_values, **options)
    pooled = outputs.last_hidden_state[:, 0] if tower.config.model_type == "vit" else outputs.pooler_output
    return pooled.detach().flatten(1).numpy()
