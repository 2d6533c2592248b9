"""Transformers' vision and multimodal models, traced to TorchScript, give Python's results wherever
their weights are. Muster has no code for any of them."""

import copy
import json

import pytest
import torch
import transformers
from jobs import BIN, run
from safetensors.torch import load_file, save_file

PROBE = BIN.parent / "tests/bin/placement-probe"
PASSES = 3
TOLERANCE = {"atol": 1e-5, "rtol": 1e-5}
ENCODER = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2}
ENCODER |= {"intermediate_size": 48}
VIT = ENCODER | {"image_size": 32, "patch_size": 8}
TEXT = ENCODER | {"vocab_size": 50, "bos_token_id": 0, "eos_token_id": 2, "pad_token_id": 1}
CONVNEXT = {"hidden_sizes": [8, 12, 16, 20], "depths": [1, 2, 2, 2]}
SWIN = {"image_size": 32, "patch_size": 2, "embed_dim": 12, "window_size": 4}
SWIN |= {"depths": [2, 2, 2], "num_heads": [2, 2, 4]}

# The class, its configuration, and its inputs other than the pixels.
FAMILIES = {
    "beit": ("BeitForImageClassification", VIT | {"use_relative_position_bias": True}),
    "clip": (
        "CLIPModel",
        {"text_config": TEXT, "vision_config": VIT, "projection_dim": 16},
        "input_ids",
    ),
    "convnext": ("ConvNextForImageClassification", CONVNEXT),
    "cvt": (
        "CvtForImageClassification",
        {"embed_dim": [16, 24, 32], "num_heads": [1, 2, 2], "depth": [1, 2, 3]},
    ),
    "dinov2": ("Dinov2ForImageClassification", VIT),
    "mobilenet_v2": (
        "MobileNetV2ForImageClassification",
        {"depth_multiplier": 0.25, "finegrained_output": False},
    ),
    "mobilevit": (
        "MobileViTForImageClassification",
        {"hidden_sizes": [16, 16, 24], "neck_hidden_sizes": [8, 8, 12, 12, 16, 16, 32]},
    ),
    "sam": (
        "SamModel",
        {
            "vision_config": VIT
            | {"output_channels": 32, "mlp_dim": 48, "num_pos_feats": 16}
            | {"window_size": 3, "global_attn_indexes": [1]},
            "prompt_encoder_config": {"hidden_size": 32, "image_size": 32, "patch_size": 8},
            "mask_decoder_config": {"hidden_size": 32, "mlp_dim": 48, "iou_head_hidden_dim": 16}
            | {"num_attention_heads": 2},
        },
        "input_points",
    ),
    "segformer": (
        "SegformerForSemanticSegmentation",
        {
            "hidden_sizes": [8, 16, 20, 24],
            "num_attention_heads": [1, 2, 2, 2],
            "decoder_hidden_size": 16,
        },
    ),
    "swin": ("SwinForImageClassification", SWIN),
    "trocr": (
        "VisionEncoderDecoderModel",
        {
            "encoder": VIT | {"model_type": "deit"},
            "decoder": {"model_type": "trocr", "vocab_size": 50, "d_model": 32, "use_cache": False}
            | {"decoder_layers": 2, "decoder_attention_heads": 2, "decoder_ffn_dim": 48},
        },
        "decoder_input_ids",
    ),
    "upernet": (
        "UperNetForSemanticSegmentation",
        {
            "backbone_config": CONVNEXT
            | {"model_type": "convnext", "out_features": [f"stage{i}" for i in (1, 2, 3, 4)]},
            **{"hidden_size": 12, "auxiliary_in_channels": 16, "auxiliary_channels": 8},
        },
    ),
    "vit": ("ViTForImageClassification", VIT),
    "yolos": ("YolosForObjectDetection", VIT | {"image_size": [48, 64], "num_detection_tokens": 5}),
}


class Traceable(torch.nn.Module):
    """Takes its inputs by position, and returns the results that are tensors."""

    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs):
        results = self.model(**dict(zip(self.names, inputs, strict=True)))
        return {name: value for name, value in results.items() if torch.is_tensor(value)}


def random_model(class_name, settings):
    model_class = getattr(transformers, class_name)
    model = model_class(model_class.config_class(**copy.deepcopy(settings)))
    # As they start, many tensors are all alike or so small that a wrong one would not show.
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.dim() > 1:
                parameter.normal_(std=parameter[0].numel() ** -0.5)
            else:
                parameter += 0.2 * torch.randn_like(parameter)
    return model


def learn_statistics(model, inputs):
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.train().momentum = 1
    model(*inputs)
    model.eval()


def random_inputs(names, rows=2):
    makers = {
        "pixel_values": lambda: torch.randn(rows, 3, 32, 32),
        "input_ids": lambda: torch.randint(3, 50, (rows, 7)),
        "decoder_input_ids": lambda: torch.randint(3, 50, (rows, 7)),
        "input_points": lambda: 32 * torch.rand(rows, 1, 3, 2),
    }
    return tuple(makers[name]() for name in names)


def export(family, folder):
    """Writes the model and an input that it was not traced with. Returns Python's results."""
    torch.manual_seed(0)
    class_name, settings, *others = FAMILIES[family]
    names = ["pixel_values", *others]
    model = Traceable(random_model(class_name, settings), names).eval()
    example, inputs = random_inputs(names), random_inputs(names)
    with torch.no_grad():
        learn_statistics(model, random_inputs(names, rows=16))
        torch.jit.trace(model, example, strict=False, check_trace=False).save(folder / "model.pt")
        expected, other = model(*inputs), model(*example)
    for name, tensor in expected.items():
        assert (tensor - other[name]).abs().max() > 1e-3, f"{name} hardly depends on the input"
    save_file({str(i): tensor for i, tensor in enumerate(inputs)}, folder / "inputs.safetensors")
    return expected


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("family", FAMILIES)
def test_on_devices(tmp_path, family):
    """The devices are mocks that refuse an operator with tensors from two of them."""
    results = export(family, tmp_path)
    report = json.loads(run(PROBE, "run", tmp_path))
    size = report.pop("model_bytes")
    expected = {f"{name}.{i}": tensor for name, tensor in results.items() for i in range(PASSES)}
    for way, usage in report.items():
        found = load_file(tmp_path / f"{way}.safetensors")
        torch.testing.assert_close({way: found}, {way: expected}, **TOLERANCE)
        assert usage["races"] == [], way

    # The weights were where they were said to be.
    assert report["disk_offload"]["received"] == [0, 0]
    for way in ("cpu_offload", "disk_to_device"):
        assert report[way]["at_rest"] == [0, 0]
        assert report[way]["received"][0] > PASSES * size / 2
    for way in ("two_devices", "alternating"):
        assert 0 < min(report[way]["at_rest"]) <= max(report[way]["at_rest"]) < size
    assert 0 < report["device_cpu_disk"]["at_rest"][0] < 0.6 * size
