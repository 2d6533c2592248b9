#pragma once

#include <muster/detail/batch_source.h>
#include <muster/detail/reading.h>

namespace muster::detail {

template <Dataset Data, typename Collate>
class DatasetSource final : public BatchSource {
  using Examples = ExamplesOf<Data>;
  using Batch = BatchOf<Data, Collate>;
  template <typename T>
  struct HasExamples : std::conditional_t<kIs<Examples, std::vector>, IsList<T>, IsColumn<T>> {};

  static_assert(IndexedDataset<Data> || Container<Examples> || IsTensor<Examples>::value,
                "a stream's batch must be cut into examples; give its type tie_members()");

 public:
  DatasetSource(Data dataset, Collate collator)
      : dataset_(std::move(dataset)), collate_(std::move(collator)) {}

  Traits traits() const override {
    return {StreamDataset<Data>, EndsAtSize<Data>, kHasReset<Data>, Sendable<Batch>};
  }
  std::optional<std::size_t> size() override {
    if constexpr (Sized<Data>) return dataset_.size();
    return std::nullopt;
  }
  void start_epoch(std::uint64_t epoch) override {
    tell_epoch(dataset_, epoch);
    if constexpr (StreamDataset<Data> && kHasReset<Data>) dataset_.reset();
  }

  Erased read([[maybe_unused]] const std::vector<std::size_t>& indices) override {
    if constexpr (IndexedDataset<Data>) {
      auto examples = std::make_shared<Examples>(read_examples(dataset_, indices));
      if constexpr (kIs<Examples, std::vector>) require_examples(examples->size());
      return examples;
    }
    return nullptr;
  }
  StreamPiece read_next([[maybe_unused]] std::size_t count) override {
    if constexpr (StreamDataset<Data>) {
      if (auto examples = read_examples(dataset_, count)) {
        const auto rows = common_rows(row_counts<HasExamples>(*examples), "a stream's batch");
        if constexpr (HoldsTensors<Examples>) {
          walk<IsTensor>(*examples, [](at::Tensor& part, const std::string&) { own_memory(part); });
        }
        return {std::make_shared<Examples>(std::move(*examples)), {0, rows}};
      }
    }
    return {};
  }
  Erased join([[maybe_unused]] const std::vector<StreamPiece>& pieces) const override {
    if constexpr (StreamDataset<Data>) {
      std::vector<Examples*> values;
      std::vector<RowRange> ranges;
      for (const StreamPiece& piece : pieces) {
        values.push_back(static_cast<Examples*>(piece.examples.get()));
        ranges.push_back(piece.range);
      }
      return std::make_shared<Examples>(join_rows<HasExamples>(values, ranges));
    }
    return nullptr;
  }

  Erased collate(const Erased& examples) override {
    return std::make_shared<Batch>(
        std::invoke(collate_, std::move(*static_cast<Examples*>(examples.get()))));
  }
  void for_each_tensor(
      [[maybe_unused]] const Erased& batch,
      [[maybe_unused]] const std::function<void(at::Tensor&)>& visit) const override {
    if constexpr (HoldsTensors<Batch>) {
      walk<IsTensor>(typed(batch), [&](at::Tensor& tensor, const std::string&) { visit(tensor); });
    }
  }
  Erased copy([[maybe_unused]] const Erased& batch) const override {
    if constexpr (std::is_copy_constructible_v<Batch> && made_of<Batch, IsCopyable>()) {
      return std::make_shared<Batch>(typed(batch));
    }
    return nullptr;
  }
  PackedObject pack([[maybe_unused]] const Erased& batch) const override {
    if constexpr (Sendable<Batch>) return pack_object(typed(batch));
    return {};
  }
  Erased unpack([[maybe_unused]] PackedObject packed) const override {
    if constexpr (Sendable<Batch>) return std::make_shared<Batch>(packed.take<Batch>());
    return nullptr;
  }

 private:
  static Batch& typed(const Erased& batch) { return *static_cast<Batch*>(batch.get()); }

  Data dataset_;
  Collate collate_;
};

}  // namespace muster::detail
