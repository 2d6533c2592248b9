#pragma once

#include <muster/accelerator.h>

#include "apps/infer/task.h"
#include "apps/infer/text_output.h"

namespace muster::infer {

/// Continues the prompts of the flags, which are texts or token ids.
class Generation {
 public:
  /// Collective. Reads and checks them, and needs no weights yet. All must outlive it.
  Generation(Accelerator& accelerator, apps::TextHelper& helper, models::LanguageModel& model,
             const hub::ModelFolder& folder, const Arguments& arguments);
  Generation(const Generation&) = delete;
  Generation& operator=(const Generation&) = delete;
  ~Generation() = default;

  Task task();
  /// On rank 0. Prints the texts that are not out yet, or writes all to a .jsonl file.
  void put_out_texts(const Result& result);

 private:
  Result run(const TensorMap& batch, std::int64_t first_row);
  void limit_length(const hub::InputCheck& check);

  models::LanguageModel& model_;
  const Arguments& arguments_;
  bool is_main_;
  bool prints_;
  models::GenerationConfig config_;
  /// The helper's answer, if they are texts.
  nlohmann::json texts_;
  models::Tokens prompts_;
  TextOutput output_;
};

}  // namespace muster::infer
