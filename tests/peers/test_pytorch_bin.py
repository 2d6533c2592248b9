import json

import pytest
import torch
from jobs import BIN, launch, load_strictly, small_model


def write_single(state, folder):
    torch.save(state, folder / "pytorch_model.bin")


def write_legacy(state, folder):
    """As old GPT-2 files are: with masks, and matrices that are transposed views."""
    state = {
        name: tensor.t().contiguous().t() if tensor.dim() == 2 else tensor
        for name, tensor in state.items()
    }
    state["transformer.h.0.attn.bias"] = torch.ones(1, 1, 19, 19, dtype=torch.uint8).tril()
    torch.save(state, folder / "pytorch_model.bin", _use_new_zipfile_serialization=False)


def write_sharded(state, folder):
    places = {
        name: f"pytorch_model-0000{1 + 3 * i // len(state)}-of-00003.bin"
        for i, name in enumerate(state)
    }
    for shard in set(places.values()):
        torch.save({name: state[name] for name in state if places[name] == shard}, folder / shard)
    index = {"metadata": {}, "weight_map": places}
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps(index))


@pytest.mark.parametrize("mode", ["rank0", "sliced"])
@pytest.mark.parametrize("write", [write_single, write_legacy, write_sharded])
def test_reads_what_transformers_reads(tmp_path, write, mode):
    model, folder, output = small_model(), tmp_path / "model", tmp_path / "output"
    state = model.state_dict()
    assert state["lm_head.weight"].data_ptr() == state["transformer.wte.weight"].data_ptr()
    model.config.save_pretrained(folder)
    write(state, folder)

    command = [BIN / "muster-train", "--model", folder, "--steps", 0, "--output", output]
    launch(2, "--use-fsdp", *command, "--load-mode", mode)

    for written in (folder, output):
        torch.testing.assert_close(load_strictly(written).state_dict(), state, atol=0, rtol=0)
