"""Fine-tunes with TRL's SFTTrainer, on the batches that muster-train takes under --no-shuffle."""

import argparse
import json
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl import SFTConfig, SFTTrainer


class Metrics(TrainerCallback):  # type: ignore[misc]
    def __init__(self, file: Path) -> None:
        self.file, self.start = file, 0.0

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.start = time.perf_counter()

    def on_log(self, _: Any, state: Any, __: Any, logs: dict[str, Any], **___: Any) -> None:
        if state.is_world_process_zero and "loss" in logs:
            with self.file.open("a") as stream:
                line = {"loss": float(logs["loss"]), "seconds": time.perf_counter() - self.start}
                print(json.dumps(line), file=stream)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for flag in ("--model", "--data", "--metrics"):
        parser.add_argument(flag, required=True)
    parser.add_argument("--adapter", help="LoRA's starting values; without it, all weights train")
    parser.add_argument("--batch-size", type=int, required=True)
    parser.add_argument("--lr", type=float, required=True)
    parser.add_argument("--recompute", action="store_true", help="as TRL does by default")
    given = parser.parse_args()

    model = AutoModelForCausalLM.from_pretrained(given.model, dtype=torch.float32)
    if given.adapter:
        model = PeftModel.from_pretrained(model, given.adapter, is_trainable=True)
    chats = [json.loads(line)["messages"] for line in Path(given.data).read_text().splitlines()]
    # So that only the answer counts: the model's template does not mark it.
    rows = Dataset.from_list([{"prompt": chat[:-1], "completion": chat[-1:]} for chat in chats])
    with tempfile.TemporaryDirectory() as folder:
        config = SFTConfig(
            output_dir=folder,
            use_cpu=True,
            bf16=False,
            gradient_checkpointing=given.recompute,
            per_device_train_batch_size=given.batch_size,
            num_train_epochs=1,
            train_sampling_strategy="sequential",
            learning_rate=given.lr,
            lr_scheduler_type="constant",
            weight_decay=0.01,
            max_grad_norm=1.0,
            ddp_backend="gloo",
            ddp_find_unused_parameters=False,
            logging_steps=1,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        tokenizer = AutoTokenizer.from_pretrained(given.model)
        callbacks = [Metrics(Path(given.metrics))]
        SFTTrainer(
            model, config, train_dataset=rows, processing_class=tokenizer, callbacks=callbacks
        ).train()


if __name__ == "__main__":
    main()
