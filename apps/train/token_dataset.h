#pragma once

#include <muster/models/language_model.h>

#include "apps/common/text_helper.h"
#include "apps/train/arguments.h"
#include "apps/train/dataset.h"

// A batch of tokens has the `ids`, and the `targets` that the model is to predict in each place of
// its output. Only an encoder needs a `mask`. Rows of text have their `lengths` too.
namespace muster::train {

/// What reading data needs to know of a language model.
struct TextModel {
  std::filesystem::path folder;
  models::TextTraits traits;
  bool is_byte_level = false;

  std::string peft_task() const { return traits.has_encoder() ? "SEQ_2_SEQ_LM" : "CAUSAL_LM"; }
};

struct TokenData {
  Dataset dataset;
  bool are_bytes = false;
};

/// Collective. Checks the whole file against the model, so that a bad row cannot end a run halfway.
TokenData read_tokens(PartialState& job, apps::TextHelper& helper,
                      const std::filesystem::path& file, const Arguments& arguments,
                      const TextModel& model);

/// Whether --data is a file of tensors.
bool has_tensors(const Arguments& arguments);

/// See `Task`.
std::int64_t example_length_for(const Arguments& arguments, const TextModel& model);
TensorMap example_tokens(const Arguments& arguments, const TextModel& model, std::int64_t rows,
                         std::int64_t length);

/// In so many of a batch's first rows.
std::int64_t tokens_in(const TensorMap& batch, std::int64_t rows);

}  // namespace muster::train
