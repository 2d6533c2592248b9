#pragma once

#include "runtime/checkpoint/reader.h"
#include "runtime/ranks/job.h"

namespace muster::state {

/// Collects what is to be read from a checkpoint and what is to be done with it, so that nothing
/// changes until all of it is known to fit and to be whole.
class LoadPlan {
 public:
  LoadPlan(const Manifest& manifest, const detail::Job& job)
      : manifest_(manifest), job_(job), rank_(job.membership.rank) {}

  const detail::Job& job() const { return job_; }

  const Manifest& manifest() const { return manifest_; }
  int rank() const { return rank_; }
  /// Whether each rank has the place among the data that it had, so that its own state still fits.
  bool has_same_ranks() const { return describe_other_ranks().empty(); }
  /// As in "4 ranks, and this job has 2". Empty if they are the same.
  std::string describe_other_ranks() const;

  /// Fills `values`, which is this rank's part if there is a shard, on every rank.
  void fill(const std::string& part, const std::string& name, at::IntArrayRef shape,
            const at::Tensor& values, const core::Shard* shard = nullptr);
  /// A new tensor on the CPU, for the ranks that `is_for` accepts. The others get an undefined one.
  at::Tensor fetch(const std::string& name, const std::function<bool(int)>& is_for);
  /// The same, if it must have the shape of `like`, and a type that converts to its.
  at::Tensor fetch_like(const std::string& name, const at::Tensor& like,
                        const std::function<bool(int)>& is_for);
  /// For when the fetched tensors have their values, and nothing has changed. It throws to refuse.
  void check(std::function<void()> trial) { trials_.push_back(std::move(trial)); }
  /// Notes a way in which the checkpoint does not fit the program.
  void object(std::string reason) { objections_.push_back(std::move(reason)); }
  /// For when all tensors have their values.
  void afterwards(std::function<void()> action) { actions_.push_back(std::move(action)); }

  /// Collective. Throws, with nothing changed, if there are objections or the files are damaged.
  void carry_out(core::ProcessGroup& process_group, Reader& reader,
                 const std::filesystem::path& path);

 private:
  /// Each objects, and gives null, if the tensor is missing or does not fit.
  const SavedTensor* find(const std::string& part, const std::string& name);
  const SavedTensor* find_fitting(const std::string& part, const std::string& name,
                                  at::IntArrayRef shape, at::ScalarType dtype);

  const Manifest& manifest_;
  const detail::Job& job_;
  int rank_;
  std::vector<Want> fetches_;
  std::vector<Want> fills_;
  std::vector<std::function<void()>> trials_;
  std::vector<std::string> objections_;
  std::vector<std::function<void()>> actions_;
};

}  // namespace muster::state
