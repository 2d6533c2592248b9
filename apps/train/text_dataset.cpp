#include "apps/train/text_dataset.h"

#include <fmt/format.h>
#include <muster/models/language_model.h>
#include <sys/mman.h>

#include <nlohmann/json.hpp>

namespace muster::train {
namespace {

class TokenFiles {
 public:
  TokenFiles(const std::filesystem::path& folder, std::int64_t rows, std::int64_t tokens,
             bool has_encoder)
      : ids_(at::from_file((folder / "ids").string(), /*shared=*/false, tokens, at::kInt)),
        counts_(at::from_file((folder / "counts").string(), /*shared=*/false, tokens, at::kBool)),
        starts_(at::from_file((folder / "starts").string(), /*shared=*/false, rows + 1, at::kLong)),
        has_encoder_(has_encoder) {}

  std::int64_t length(std::int64_t row) const { return start(row + 1) - start(row); }

  TensorMap select(const at::Tensor& rows) const {
    std::vector<at::Tensor> inputs;
    std::vector<at::Tensor> labels;
    std::vector<std::int64_t> lengths;
    for (const at::Tensor& number : rows.unbind()) {
      const auto row = number.item<std::int64_t>();
      const at::Tensor ids = ids_.narrow(0, start(row), length(row)).to(at::kLong);
      const at::Tensor counts = counts_.narrow(0, start(row), length(row));
      const at::Tensor is_given = counts.logical_not();
      inputs.push_back(has_encoder_ ? ids.masked_select(is_given) : ids);
      labels.push_back(has_encoder_ ? ids.masked_select(counts)
                                    : ids.masked_fill(is_given, models::kIgnoredLabel));
      lengths.push_back(ids.numel());
    }
    // Or the whole file would come to count as this process's memory.
    for (const at::Tensor& mapped : {ids_, counts_, starts_}) {
      ::madvise(mapped.data_ptr(), mapped.nbytes(), MADV_DONTNEED);
    }

    const at::Tensor ids = at::pad_sequence(inputs, /*batch_first=*/true, -1);
    const at::Tensor targets =
        at::pad_sequence(labels, /*batch_first=*/true, models::kIgnoredLabel);
    TensorMap batch = {{"ids", ids.clamp_min(0)},
                       {"targets", has_encoder_ ? targets : models::next_labels(targets)},
                       {"lengths", at::tensor(lengths)}};
    if (has_encoder_) batch["mask"] = ids.ge(0);
    return batch;
  }

 private:
  std::int64_t start(std::int64_t row) const { return starts_.const_data_ptr<std::int64_t>()[row]; }

  at::Tensor ids_;
  at::Tensor counts_;
  at::Tensor starts_;
  bool has_encoder_;
};

}  // namespace

Dataset map_token_files(const nlohmann::json& made, bool has_encoder) {
  const std::int64_t rows = made.at("rows");
  const TokenFiles files(made.at("path").get<std::string>(), rows, made.at("tokens"), has_encoder);
  const std::string fingerprint = fmt::format("{} rows of text with the checksum {}", rows,
                                              made.at("checksum").get<std::string>());
  return {static_cast<std::size_t>(rows), std::bind_front(&TokenFiles::select, files),
          [=] { return std::string(fingerprint); }, std::bind_front(&TokenFiles::length, files)};
}

}  // namespace muster::train
