"""Exports a folder's model that Muster has no C++ for, with its loss."""

from pathlib import Path
from typing import Any

from muster_text.cache import Summary, cached, checksum_of

TOKEN_NAMES = {"input_ids", "attention_mask", "labels"}


def model_class(config: Any) -> tuple[Any, bool]:
    """The one that it was saved as, and whether that continues text."""
    import transformers

    mapping = (
        transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING
        if config.is_encoder_decoder
        else transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    )
    language = mapping.get(type(config), None)
    names = config.architectures or []
    saved = getattr(transformers, names[0], None) if names else language
    if not isinstance(saved, type) or not issubclass(saved, transformers.PreTrainedModel):
        raise ValueError(f"Transformers has no class {names}, and a model's own code is never run")
    return saved, saved is language


def write_export(model_folder: Path, tensors: str | None, folder: Path) -> Summary:
    import export
    import torch
    import transformers
    from safetensors import safe_open

    config = transformers.AutoConfig.from_pretrained(model_folder, trust_remote_code=False)
    kind, is_language = model_class(config)
    example = {}
    if tensors:
        with safe_open(tensors, "pt") as data:
            example = {name: data.get_slice(name)[:2].clone() for name in data.keys()}  # noqa: SIM118
    if is_language := is_language and set(example) <= TOKEN_NAMES:
        example = {"input_ids": torch.ones(3, 7).long(), "labels": torch.ones(3, 7).long()}
        if config.is_encoder_decoder:
            example |= {
                "attention_mask": torch.ones(3, 7).long(),
                "labels": torch.ones(3, 5).long(),
            }
    elif not tensors:
        raise ValueError(
            f"it is a {kind.__name__}, which does not continue text; give --data a safetensors "
            "file with the arguments of its forward, labels among them"
        )
    model, report = kind.from_pretrained(
        model_folder, dtype=torch.float32, output_loading_info=True
    )
    if missing := sorted(report["missing_keys"]):
        raise ValueError(
            f"its weights lack {', '.join(missing[:5])}; for a new head, use export.py"
        )
    model.config.save_pretrained(folder)
    try:
        export.export(export.without_python_state(model), example, folder / "model.pt2")
    except RuntimeError as error:
        raise ValueError(f"torch.export fails on it: {str(error).splitlines()[0]}") from error
    text = config.get_text_config()
    return {
        "is_language": is_language,
        "has_encoder": config.is_encoder_decoder,
        "vocab_size": getattr(text, "vocab_size", 0),
        "context": getattr(text, "max_position_embeddings", None),
    }


def exported(model: str, tensors: str | None) -> Summary:
    import importlib.metadata

    folder = Path(model)
    files = [
        file
        for file in sorted(folder.iterdir())
        if file.suffix in (".safetensors", ".bin", ".json")
    ]
    layout = {}
    if tensors:
        from safetensors import safe_open

        with safe_open(tensors, "np") as data:
            slices = {name: data.get_slice(name) for name in data.keys()}  # noqa: SIM118
            layout = {name: [x.get_dtype(), x.get_shape()[1:]] for name, x in slices.items()}
    checksum = checksum_of(files)
    sources = [checksum, layout, importlib.metadata.version("torch")]
    summary = cached("exports", sources, lambda new: write_export(folder, tensors, new))
    return summary | {"checksum": checksum}
