// Tunes a Hugging Face folder's language model with LoRA, and continues a row with it:
//
//     muster launch --use-fsdp muster-example-tune MODEL TOKENS.safetensors OUTPUT

#include <muster/models/label_loss.h>
#include <muster/models/pretrained.h>
#include <muster/muster.h>
#include <torch/torch.h>

int main(int argc, char** argv) {
  return muster::run([&] {
    if (argc != 4) throw muster::Error("give a model, a file with input_ids, and a folder");
    const std::filesystem::path output = argv[3];
    namespace models = muster::models;
    muster::Accelerator accelerator;
    const torch::Tensor ids = muster::load_tensors(argv[2]).at("input_ids");
    auto loader = accelerator.prepare(torch::data::datasets::TensorDataset(ids), {.batch_size = 2});

    const models::Pretrained pretrained(accelerator, argv[1]);
    const auto& model = pretrained.model();

    muster::add_lora(model, {.rank = 8, .targets = {"q_proj", "v_proj"}});
    torch::optim::AdamW adamw(model->parameters(), 1e-2);
    auto optimizer = accelerator.prepare(model, adamw, pretrained.prepare_options());
    for (auto& batch : loader) {
      accelerator.backward(
          models::label_loss(*model, {batch.data}, models::next_labels(batch.data)));
      optimizer.step();
      optimizer.zero_grad();
    }
    accelerator.save_lora(model, output / "adapter");

    pretrained.save(accelerator, output / "merged");

    model->eval();
    models::GenerationConfig config = pretrained.generation_config();
    config.num_beams = 3;
    config.max_new_tokens = 8;
    accelerator.run_uneven([&] {
      const models::Tokens prompt{ids.slice(0, 0, 1).to(accelerator.device())};
      accelerator.print(c10::IntArrayRef(models::generate(*model, prompt, config).new_tokens[0]));
    });
  });
}
