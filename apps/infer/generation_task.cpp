#include "apps/infer/generation_task.h"

#include <fmt/format.h>

#include <iostream>

#include "apps/common/mesh.h"
#include "apps/infer/token_input.h"

namespace muster::infer {
namespace {

models::GenerationConfig generation_config_for(const models::LanguageModel& model,
                                               const hub::ModelFolder& folder,
                                               const Arguments& arguments) {
  const auto& given = arguments.generation;
  nlohmann::json overrides = given;
  nlohmann::json defaults = nlohmann::json::object();
  if (arguments.do_sample) {
    overrides["do_sample"] = *arguments.do_sample;
  } else if (given.contains("temperature") || given.contains("top_k") || given.contains("top_p")) {
    overrides["do_sample"] = true;
    defaults["top_k"] = 0;
  }
  if (const auto& early = arguments.early_stopping) {
    overrides["early_stopping"] =
        *early == "never" ? nlohmann::json(*early) : nlohmann::json(*early == "true");
  }
  if (!arguments.stop_strings.empty()) overrides["stop_strings"] = arguments.stop_strings;
  return folder.generation_config(model.traits(), defaults, overrides);
}

/// As `input_ids` and `attention_mask`, padded where Transformers wants them for this model.
TensorMap padded_prompts(const nlohmann::json& texts, const models::GenerationConfig& config) {
  std::vector<at::Tensor> rows;
  for (const nlohmann::json& text : texts) {
    rows.push_back(at::tensor(text.at("ids").get<models::TokenList>()));
  }
  const at::Tensor ids =
      at::pad_sequence(rows, /*batch_first=*/true, -1, config.start_token ? "right" : "left");
  // With no token that ends a row, the config's padding may be outside the vocabulary.
  return {
      {"input_ids",
       ids.masked_fill(ids.lt(0), config.end_tokens.empty() ? 0 : config.pad_token.value_or(0))},
      {"attention_mask", ids.ge(0)}};
}

}  // namespace

Generation::Generation(Accelerator& accelerator, apps::TextHelper& helper,
                       models::LanguageModel& model, const hub::ModelFolder& folder,
                       const Arguments& arguments)
    : model_(model),
      arguments_(arguments),
      is_main_(accelerator.is_main_process()),
      prints_(arguments.prints_text() && accelerator.is_main_process()),
      config_(generation_config_for(model, folder, arguments)),
      output_(helper, folder.path()) {
  const hub::InputCheck check = check_for(arguments);
  if (config_.max_time && apps::model_parallel_group(accelerator).size() > 1) {
    throw Error(
        "the ranks that divide one model would not agree on max_time; use --max-new-tokens");
  }
  if (arguments.has_text()) {
    const std::filesystem::path& file = arguments.prompts_file;
    texts_ = helper.ask_once(
        accelerator,
        {{"do", "prompts"},
         {"model", folder.path().string()},
         {"texts", arguments.prompts},
         {"file", file.empty() ? nlohmann::json() : apps::data_file(file, arguments.data_flags)},
         {"as_chat", arguments.data_flags.is_chat}},
        "cannot read the prompts" + (file.empty() ? "" : " in " + file.string()));
  }
  if (!config_.stop_strings.empty()) {
    config_.token_texts =
        helper.ask_once(accelerator, {{"do", "token_texts"}, {"model", folder.path().string()}},
                        "cannot look for stop_strings");
  }
  const TensorMap tensors =
      arguments.has_text() ? padded_prompts(texts_, config_) : load_token_file(arguments, check);
  prompts_ = read_prompts(tensors, model, check);
  check.require_only(tensors, {"input_ids", "attention_mask", "labels"});
  if (!prompts_.mask.defined()) prompts_.mask = config_.mask_for(prompts_.ids);
  check.require_no_empty_row(prompts_.mask);
  limit_length(check);
}

void Generation::limit_length(const hub::InputCheck& check) {
  constexpr std::int64_t kDefaultNewTokens = 256;
  const models::TextTraits& model = model_.traits();
  const std::int64_t longest = prompts_.mask.defined()
                                   ? prompts_.mask.sum(1).max().item<std::int64_t>()
                                   : prompts_.ids.size(1);
  check.require_positions(longest, model);
  if (!config_.max_length) {
    config_.max_new_tokens = config_.max_new_tokens.value_or(kDefaultNewTokens);
  }
  const std::int64_t wanted = config_.room_after(model.has_encoder() ? 1 : longest);
  if (wanted < 1) {
    check.refuse(fmt::format(
        "a prompt of {} tokens leaves no room below the max_length of {}; give --max-new-tokens",
        longest, config_.max_length.value_or(0)));
  }
  if (!model.max_positions) return;
  // The last token is never read.
  const std::int64_t room = *model.max_positions - longest + 1;
  if (wanted <= room) return;
  if (!arguments_.has_length()) {
    if (is_main_) {
      std::cerr << fmt::format(
          "muster-infer: a row ends where it fills the model's {} positions; the longest prompt "
          "leaves room for {} new tokens\n",
          *model.max_positions, room);
    }
    return;
  }
  check.refuse(fmt::format(
      "after a prompt of {} tokens, the model's {} positions (\"{}\" in its config) leave room for "
      "{} new ones, not {}; lower --max-new-tokens",
      longest, *model.max_positions, model.positions_key, room, wanted));
}

Task Generation::task() {
  Task task{.run = std::bind_front(&Generation::run, this),
            .output_name = "sequences",
            .pad_token = config_.filler()};
  put_tokens(task.inputs, "", prompts_);
  return task;
}

Result Generation::run(const TensorMap& batch, std::int64_t first_row) {
  models::Tokens tokens = tokens_in(batch, "");
  const at::Tensor given = tokens.ids;
  const bool has_encoder = model_.traits().has_encoder();
  if (arguments_.has_text() && tokens.mask.defined()) {
    // The padding that only longer prompts of other batches need.
    const auto longest = tokens.mask.sum(1).max().item<std::int64_t>();
    const std::int64_t first = has_encoder ? 0 : given.size(1) - longest;
    const at::Tensor mask = tokens.mask.narrow(1, first, longest);
    tokens = {given.narrow(1, first, longest), mask.all().item<bool>() ? at::Tensor() : mask};
  }
  models::GenerationOptions options{
      .seed = arguments_.seed, .first_row = first_row, .ignores_padding = arguments_.has_text()};
  if (prints_) {
    options.on_token = [&](std::int64_t row, std::int64_t token, bool is_last) {
      output_.stream(first_row + row, token, is_last);
    };
  }
  auto [sequences, rows] = models::generate(model_, tokens, config_, options);
  for (std::int64_t row = 0; prints_ && row < std::ssize(rows); ++row) {
    output_.print(first_row + row, rows[row]);
  }
  if (!has_encoder) sequences = at::cat({given.cpu(), sequences.slice(1, tokens.ids.size(1))}, 1);
  return {sequences, std::move(rows)};
}

void Generation::put_out_texts(const Result& result) {
  if (arguments_.output.extension() == ".jsonl") {
    output_.write(arguments_.output, texts_, result.new_tokens);
  }
  for (std::int64_t row = 0; prints_ && row < std::ssize(result.new_tokens); ++row) {
    output_.print(row, result.new_tokens[row]);
  }
}

}  // namespace muster::infer
