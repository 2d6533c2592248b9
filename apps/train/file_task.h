#pragma once

#include "apps/train/task.h"
#include "models/hub/model_file.h"

namespace muster::train {

/// For a .pt2 or TorchScript file, whose first result is its loss.
class FileTask : public Task {
 public:
  FileTask(Accelerator& accelerator, const Arguments& arguments, const std::filesystem::path& file);

  ModuleRef model() const override { return file_.module(); }
  std::string title() const override { return file_.title(); }
  std::filesystem::path source_of_weights() const override;
  PrepareOptions prepare_options() const override;
  std::string settings() const override;

  Dataset read_data(Accelerator& accelerator, apps::TextHelper& helper,
                    const std::filesystem::path& path) override;
  TensorMap example_batch(std::int64_t rows, std::int64_t length) const override;
  std::int64_t example_length() const override { return 0; }
  void require_batch_size(std::int64_t rows) const override;
  const char* unit() const override { return "rows"; }
  std::int64_t units_in(const TensorMap& /*batch*/, std::int64_t rows) const override {
    return rows;
  }

  TensorMap inputs_for(TensorMap batch, std::int64_t real_rows) const override;
  BatchLoss loss(const TensorMap& inputs) override;
  BatchLoss held_out_loss(const TensorMap& inputs) override;
  Layers layers() const override;
  std::function<void()> eval() override;

  void require_replaceable_output() const override;
  void write_model_files(const std::filesystem::path& /*folder*/) const override {}
  void save(Accelerator& accelerator) override;

 protected:
  const Arguments& arguments() const { return arguments_; }

 private:
  const Arguments& arguments_;
  hub::ModelFile file_;
  bool has_pipeline_;
  /// Of `--data`, once a plan has asked for it.
  mutable TensorMap first_row_;
};

}  // namespace muster::train
