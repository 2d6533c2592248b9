"""Architectures that Muster has no code for, exported and trained on three FSDP ranks."""

import copy

import pytest
import torch
import transformers
from export import without_python_state
from exported import FileRun, without_dropout
from jobs import disturbed
from test_families import CONVNEXT, FAMILIES, SWIN, VIT

ROWS, WORDS = 6, 50
IDS = {"vocab_size": WORDS, "bos_token_id": 0, "eos_token_id": 2, "pad_token_id": 1}
LAYERS = IDS | {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
TEXT = LAYERS | {"intermediate_size": 48}
GROUPED = TEXT | {"num_key_value_heads": 2, "head_dim": 8}
EXPERTS = GROUPED | {"num_experts_per_tok": 2}
SMALL_EXPERTS = EXPERTS | {"num_experts": 4, "moe_intermediate_size": 16}
BART = IDS | {"d_model": 32, "decoder_start_token_id": 0}
for side in ("encoder", "decoder"):
    BART |= {f"{side}_layers": 2, f"{side}_attention_heads": 4, f"{side}_ffn_dim": 48}
T5 = IDS | {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4}
T5 |= {"decoder_start_token_id": 0}
MOBILE = FAMILIES["mobilenet_v2"]
WAVES = TEXT | {"conv_dim": [8, 8], "conv_stride": [4, 2], "conv_kernel": [5, 3]}
WAVES |= {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}


def tokens(length=9):
    return torch.randint(3, WORDS, (ROWS, length))


def padded(length=9):
    return (torch.arange(length) < torch.randint(3, length + 1, (ROWS, 1))).long()


def text():
    ids, mask = tokens(), padded()
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def classes():
    return {"labels": torch.randint(2, (ROWS,))}


def targets():
    return {"labels": tokens(5).masked_fill(padded(5) == 0, -100)}


def pixels(size=32):
    return {"pixel_values": torch.randn(ROWS, 3, size, size)}


BATCHES = {
    "text": text,
    "sentences": lambda: text() | classes(),
    "pairs": lambda: text() | targets(),
    "images": lambda: pixels() | classes(),
    "large images": lambda: pixels(128) | classes(),
    "masks": lambda: pixels() | {"labels": torch.randint(2, (ROWS, 32, 32))},
    "captions": lambda: pixels() | targets(),
    "spectra": lambda: {"input_features": torch.randn(ROWS, 8, 20)} | targets(),
    "waves": lambda: {"input_values": torch.randn(ROWS, 100)} | classes(),
}
# The class, its configuration, and the kind of its batches.
ARCHITECTURES = [
    ("GPT2LMHeadModel", LAYERS, "text"),
    ("LlamaForCausalLM", GROUPED, "text"),
    ("MistralForCausalLM", GROUPED | {"sliding_window": 4}, "text"),
    ("Qwen3ForCausalLM", GROUPED, "text"),
    ("Gemma2ForCausalLM", GROUPED, "text"),
    ("Phi3ForCausalLM", GROUPED, "text"),
    ("GPTNeoXForCausalLM", TEXT, "text"),
    ("OPTForCausalLM", LAYERS | {"ffn_dim": 48, "word_embed_proj_dim": 32}, "text"),
    ("GPTJForCausalLM", LAYERS | {"rotary_dim": 4}, "text"),
    ("BloomForCausalLM", LAYERS, "text"),
    ("MixtralForCausalLM", EXPERTS | {"num_local_experts": 4}, "text"),
    ("Qwen3MoeForCausalLM", SMALL_EXPERTS, "text"),
    ("OlmoeForCausalLM", EXPERTS | {"num_experts": 4}, "text"),
    ("BertForMaskedLM", TEXT, "text"),
    ("RobertaForSequenceClassification", TEXT, "sentences"),
    ("DistilBertForSequenceClassification", LAYERS | {"hidden_dim": 48}, "sentences"),
    ("AlbertForMaskedLM", TEXT | {"embedding_size": 16}, "text"),
    ("DebertaV2ForMaskedLM", TEXT | {"relative_attention": True}, "text"),
    ("T5ForConditionalGeneration", T5, "pairs"),
    ("BartForConditionalGeneration", BART, "pairs"),
    ("PegasusForConditionalGeneration", BART, "pairs"),
    (
        "WhisperForConditionalGeneration",
        BART | {"num_mel_bins": 8, "max_source_positions": 10},
        "spectra",
    ),
    ("Wav2Vec2ForSequenceClassification", WAVES, "waves"),
    ("HubertForSequenceClassification", WAVES, "waves"),
    (
        "ResNetForImageClassification",
        CONVNEXT | {"embedding_size": 8, "layer_type": "basic"},
        "images",
    ),
    ("Swinv2ForImageClassification", SWIN, "images"),
    ("DeiTForImageClassification", VIT, "images"),
    *((*FAMILIES[name][:2], "masks") for name in ("segformer", "upernet")),
    (*FAMILIES["trocr"][:2], "captions"),
    # With its kinks, small images or the others' rate, PyTorch's own float32 and float64 runs part.
    (MOBILE[0], MOBILE[1] | {"hidden_act": "silu"}, "large images"),
    *(
        (*family[:2], "images")
        for family in FAMILIES.values()
        if family[0].endswith("ImageClassification") and family != MOBILE
    ),
]
IN_CI = {"Llama", "Mixtral", "T5", "ResNet"}


class WithLoss(torch.nn.Module):
    """For a model whose own loss needs what a graph cannot hold, or compares the rows."""

    def __init__(self, model, result):
        super().__init__()
        self.model, self.result = model, result

    def forward(self, labels, **inputs):
        scores = self.model(**inputs)[self.result].flatten(1)[:, :2]
        return torch.nn.functional.cross_entropy(scores, labels)


def make_model(class_name, settings):
    torch.manual_seed(0)
    model_class = getattr(transformers, class_name)
    config = model_class.config_class(**copy.deepcopy(settings))
    if class_name == "VisionEncoderDecoderModel":
        config.decoder_start_token_id, config.pad_token_id = 0, 1
    return without_dropout(without_python_state(disturbed(model_class(config))))


def case(architecture):
    name = architecture[0]
    marks = [] if name.split("For")[0] in IN_CI else [pytest.mark.survey]
    return pytest.param(*architecture, id=name, marks=marks)


@pytest.mark.parametrize(("class_name", "settings", "kind"), [case(each) for each in ARCHITECTURES])
def test_trains_as_in_eager_pytorch(tmp_path, class_name, settings, kind):
    model = make_model(class_name, settings)
    batches = [BATCHES[kind]() for _ in range(4)]
    lr = 0.001 if class_name == MOBILE[0] else 0.01
    FileRun(tmp_path, model, batches, lr=lr).expect_like_pytorch(
        3, "--use-fsdp", "--fsdp-min-num-params", 2000
    )


@pytest.mark.survey
@pytest.mark.parametrize(
    ("family", "result", "others"),
    [
        ("clip", "image_embeds", lambda: {"input_ids": tokens()}),
        ("sam", "pred_masks", lambda: {"input_points": 32 * torch.rand(ROWS, 1, 3, 2)}),
        ("yolos", "logits", dict),
    ],
)
def test_trains_with_a_loss_of_the_users(tmp_path, family, result, others):
    model = WithLoss(make_model(*FAMILIES[family][:2]), result)
    batches = [classes() | pixels() | others() for _ in range(4)]
    FileRun(tmp_path, model, batches).expect_like_pytorch(3, "--use-fsdp")
