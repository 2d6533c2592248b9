#include "tests/support/exported.h"

#include <muster/muster.h>

#include "core/graph/expression.h"
#include "core/io/archived.h"
#include "core/tensor/interceptor.h"
#include "tests/support/matchers.h"
#include "tests/support/tensors.h"

namespace muster::test {
namespace {

constexpr double kEagerTolerance = 1e-5;
constexpr const char* kGraphEntry = "models/model.json";

class Exported : public testing::Test {
 protected:
  static auto load(const std::string& name, const ExportedOptions& options = {}) {
    return load_exported(exported_file(name), options);
  }

  /// A function that loads the file with the first such text in that entry replaced.
  auto loading_edited(const std::string& name, const std::string& from, const std::string& to,
                      const std::string& entry = kGraphEntry) const {
    std::string text = entry_of(exported_file(name), entry);
    copy_with_entry(exported_file(name), edited, entry,
                    text.replace(text.find(from), from.size(), to));
    return [this] { return load_exported(edited); };
  }

  static c10::IValue call_features(ExportedModule& model, const TensorMap& inputs, int power = 2) {
    c10::Dict<std::string, c10::List<at::Tensor>> extra;
    extra.insert("pairs", c10::List<at::Tensor>({inputs.at("extra.pairs.0")}));
    return model.forward({inputs.at("x"), extra, power}, {{"y", inputs.at("y")}});
  }

  static std::vector<std::string> operators_of(const std::function<void()>& body) {
    std::vector<std::string> names;
    const core::HandlerScope scope([&](core::OperatorCall& call) {
      names.emplace_back(call.name());
      return false;
    });
    body();
    return names;
  }

  const TensorMap batch = eager_results("language", "batch");
  const TensorMap results = eager_results("language", "results");
  TempDir folder;
  std::string edited = folder / "edited.pt2";
};

TEST_F(Exported, HasTheModulesAndTensorsOfPython) {
  const auto model = load("language");
  EXPECT_EQ(model->name(), "Language");
  EXPECT_EQ(model->named_modules()["blocks"]->name(), "ModuleList");
  EXPECT_EQ(model->named_modules()["blocks.1"]->name(), "Block");
  const auto parameters = model->named_parameters();
  EXPECT_TRUE(parameters["head.weight"].is_same(parameters["words.weight"]));
  for (const auto& item : parameters) EXPECT_TRUE(core::Archived::of(item.value())) << item.key();
  expect_close(state_of(*model), eager_results("language", "before"), 0);
  EXPECT_THAT(load("features")->named_buffers().keys(), testing::ElementsAre("calls"));
}

TEST_F(Exported, RunsAtOtherSizesAndFusesWhatNothingElseReads) {
  const auto model = load("language");
  const auto both = model->forward({batch.at("ids")}, {{"labels", batch.at("labels")}}).toTuple();
  EXPECT_TRUE(close(both->elements()[0].toTensor(), results.at("loss"), kEagerTolerance));
  EXPECT_TRUE(close(both->elements()[1].toTensor(), results.at("logits"), kEagerTolerance));

  ExportedLoss loss;
  EXPECT_THAT(operators_of([&] { loss = model->loss(batch); }),
              testing::AllOf(testing::Contains("aten::gelu"),
                             testing::Not(testing::Contains("aten::tanh"))));
  EXPECT_THAT(loss.value.grad_fn()->name(), mentions("LinearCrossEntropy"));
  EXPECT_TRUE(close(loss.value, results.at("loss"), kEagerTolerance));
  EXPECT_TRUE(same(loss.labels, batch.at("labels").slice(1, 1).ne(-100).sum()));
  EXPECT_THAT(load("language", {.fuse_loss = false})->first_result(batch).grad_fn()->name(),
              mentions("NllLoss"));
}

TEST_F(Exported, LetsGoOfEachValueAtItsLastUse) {
  const auto model = load("language");
  const torch::NoGradGuard no_grad;
  std::vector<c10::weak_intrusive_ptr<c10::StorageImpl>> activations;
  std::ptrdiff_t most_alive = 0;
  const core::HandlerScope scope([&](core::OperatorCall& call) {
    if (call.name() != "aten::gelu") return false;
    activations.push_back(call.arguments()[0].toTensor().storage().getWeakStorageImpl());
    const auto is_alive = [](const auto& storage) { return !storage.expired(); };
    most_alive = std::max(most_alive, std::ranges::count_if(activations, is_alive));
    return false;
  });
  model->first_result(batch);
  EXPECT_EQ(activations.size(), 2);
  EXPECT_EQ(most_alive, 1);
}

TEST_F(Exported, NestsAndBranchesAsPythonDoes) {
  const auto model = load("features");
  TensorMap inputs = eager_results("features", "inputs");
  for (const char* branch : {"true", "false"}) {
    const TensorMap expected = eager_results("features", branch);
    const auto result = call_features(*model, inputs).toGenericDict();
    model->zero_grad();
    result.at("sum").toTensor().backward();
    const auto rest = result.at("rest").toTuple();
    const auto parts = rest->elements()[3].toTuple();
    EXPECT_TRUE(rest->elements()[1].isNone());
    EXPECT_EQ(rest->elements()[2].toDouble(), 2.5);
    EXPECT_TRUE(parts->elements()[1].toTensor().equal(expected.at("last")));
    EXPECT_TRUE(close(parts->elements()[0].toTensor(), expected.at("first"), kEagerTolerance));
    EXPECT_TRUE(same(rest->elements()[0].toTensor(), expected.at("rounded")));
    EXPECT_TRUE(close(model->named_parameters()["layer.weight"].grad(), expected.at("gradient"),
                      kEagerTolerance));
    EXPECT_TRUE(close(model->first_result(inputs), expected.at("sum"), kEagerTolerance));
    inputs["y"] = -inputs["y"];
  }
  EXPECT_EQ(model->named_buffers()["calls"].item<float>(), 4);
}

TEST_F(Exported, TrainAndEvalSwitchItHoweverItWasExported) {
  const TensorMap expected = eager_results("modes", "results");
  const TensorMap x = {{"input", expected.at("x")}};
  for (const std::string form : {"training", "evaluating", "functional", "frozen"}) {
    SCOPED_TRACE(form);
    const auto model = load("modes-" + form);
    EXPECT_EQ(model->is_training(), form != "evaluating");
    EXPECT_EQ(model->children()[1]->is_training(), form != "evaluating" && form != "frozen");
    if (form == "functional") {
      EXPECT_THAT([&] { model->first_result(x); }, fails_with("run_decompositions", "gradients"));
    }
    const torch::NoGradGuard no_grad;
    model->train();
    torch::manual_seed(0);
    EXPECT_TRUE(close(model->first_result(x), expected.at("training"), kEagerTolerance));
    model->eval();
    EXPECT_TRUE(close(model->first_result(x), expected.at("evaluating"), kEagerTolerance));
    expect_close(state_of(*model), eager_results("modes", "after"), kEagerTolerance);
  }
  EXPECT_TRUE(load("modes-training", {.dropout = 0})->first_result(x).ne(0).all().item<bool>());

  const auto with_depth = load("modes-depth");
  with_depth->eval();
  EXPECT_TRUE(close(with_depth->first_result(x), expected.at("new"), kEagerTolerance));
  with_depth->children()[3]->train();
  EXPECT_FALSE(close(with_depth->first_result(x), expected.at("new"), kEagerTolerance));
  const auto with_more = loading_edited("modes-depth", R"({"as_int": 2})", R"({"as_int": 3})")();
  with_more->eval();
  EXPECT_THAT([&] { with_more->first_result(x); }, fails_with("'3' (DropPath)", "eval()"));
  const TensorMap one_row = {{"input", expected.at("x").slice(0, 0, 1)}};
  EXPECT_THAT([&] { load("modes-training")->first_result(one_row); },
              fails_with("'1'", "single row"));
  const auto with_noise = load("modes-noise");
  with_noise->eval();
  EXPECT_THAT([&] { with_noise->first_result(x); },
              fails_with("'3' (Noise)", "randn_like", "eval()"));
}

TEST_F(Exported, InputsThatBreakAGuardAreNamed) {
  const auto model = load("features");
  const TensorMap good = eager_results("features", "inputs");
  const auto calling = [&](TensorMap changes) {
    changes.insert(good.begin(), good.end());
    return [&model, changes] { model->first_result(changes); };
  };
  EXPECT_THAT(calling({{"x", torch::ones({5, 3})}}), fails_with("'x'", "size 3", "with 4"));
  EXPECT_THAT(calling({{"x", torch::ones({51, 4})}}), fails_with("'x'", "at most 50"));
  EXPECT_THAT(calling({{"x", torch::ones({5, 4}, torch::kLong)}}), fails_with("int64", "float32"));
  EXPECT_THAT(calling({{"y", torch::ones({4})}}), fails_with("'y'", "asks for 5"));
  EXPECT_THAT(calling({{"extra.pairs.0", torch::ones({9})}}), fails_with("extra.pairs.0", "10"));
  EXPECT_THAT(calling({{"z", torch::ones({1})}}), fails_with("no input 'z'"));
  EXPECT_THAT([&] { model->first_result({}); }, fails_with("not given its input 'x'"));
  EXPECT_THAT([&] { call_features(*model, good, 3); }, fails_with("power = 2"));
  EXPECT_THAT([&] { model->forward({good.at("x"), good.at("x")}); }, fails_with("'extra'", "dict"));

  const auto guarded = loading_edited("features", R"("guards_code": [)",
                                      R"("guards_code": ["L['x'].size()[0] % 2 == 0", )")();
  EXPECT_THAT([&] { guarded->first_result(good); }, fails_with("% 2 == 0", "is 5"));
}

TEST_F(Exported, SizesAreComputedAsInPython) {
  const auto value_of = [](const std::string& text) {
    return *core::graph::Expression::parse(text).evaluate({{"s0", 7}, {"L['a'].size()[1]", 9}});
  };
  const std::map<std::string, c10::IValue> expected = {
      {"-7 // 2", -4},
      {"-7 % 3 + 2 * 3 ** 2", 20},
      {"-2 ** 2", -4},
      {"7 / 2", 3.5},
      {"1 << 4 | 1", 17},
      {"2 <= L['a'].size()[1] < 9", false},
      {"not 1 == 2 and (3 > 4 or True)", true},
      {"1 == 1 or 1 // 0", true},
      {"max(1, math.floor(2.5)) if 1 else 0", 2},
      {"FloorDiv(Add(Symbol('s0', integer=True), Integer(-1)), Integer(4))", 1}};
  for (const auto& [text, value] : expected) EXPECT_EQ(value_of(text), value) << text;
  EXPECT_THAT([&] { value_of("2 ** 63"); }, fails_with("overflows"));
  EXPECT_THAT([&] { value_of("1 % 0"); }, fails_with("by zero"));
  EXPECT_THAT([&] { value_of("open(1)"); }, fails_with("'open' is not known"));
  EXPECT_THAT([&] { value_of(std::string(400, '(')); }, fails_with("nested"));
}

TEST_F(Exported, WhatCannotBeRunIsNamedAtLoad) {
  const auto with_operator = [&](const std::string& name) {
    return loading_edited("language", "torch.ops.aten.sin.default", name);
  };
  EXPECT_THAT(with_operator("torch.ops.my.sine.default"),
              fails_with("edited.pt2", "no operator my::sine"));
  EXPECT_THAT(with_operator("torch.ops.aten.from_file.default"),
              fails_with("from_file", "outside"));
  EXPECT_THAT(with_operator("torch.ops.c10d.barrier.default"),
              fails_with("c10d::barrier", "not ATen's"));
  EXPECT_THAT(with_operator("os.getcwd"), fails_with("os.getcwd"));
  EXPECT_THAT(with_operator("torch.ops.higher_order.while_loop"), fails_with("while_loop"));
  EXPECT_THAT(loading_edited("language", R"("minor": 20)", R"("minor": 21)"),
              fails_with("8.21", "8.20"));
  EXPECT_THAT(loading_edited("language", R"("nodes": )", R"("nodes": )" + std::string(200, '[')),
              fails_with("nested"));
  const std::string weights = "data/weights/model_weights_config.json";
  EXPECT_THAT(
      loading_edited("language", R"("use_pickle": false)", R"("use_pickle": true)", weights),
      fails_with("pickled"));
  EXPECT_THAT(loading_edited("language", R"({"as_int": 23})", R"({"as_int": 24})", weights),
              fails_with("larger than its data"));
  EXPECT_THAT([] { load_exported(source_file("tests/fixtures/pytorch/torchscript.pt")); },
              fails_with("not from torch.export"));
}

TEST_F(Exported, DamageIsFoundBeforeItIsUsed) {
  const std::string whole = read_file(exported_file("language"));
  const auto damage = [&](const std::string& entry) {
    std::string bytes = whole;
    bytes[bytes.find(entry_of(exported_file("language"), entry)) + 5] ^= 1;
    write_file(edited, bytes);
  };
  damage(kGraphEntry);
  EXPECT_THAT([&] { load_exported(edited); }, fails_with("edited.pt2", "damaged"));
  damage("data/weights/weight_1");
  EXPECT_THAT([&] { load_exported(edited)->first_result(batch); },
              fails_with("edited.pt2", "damaged"));
  EXPECT_THAT([&] { Accelerator().prepare(load_exported(edited)); },
              fails_with("edited.pt2", "damaged"));
  write_file(edited, whole.substr(0, whole.size() / 2));
  EXPECT_THAT([&] { load_exported(edited); }, fails_with("edited.pt2"));
}

TEST_F(Exported, RunsFromDiskInPlace) {
  save_tensors(eager_results("language", "before"), folder / "model.safetensors");
  const auto with_weights = load("language");
  const auto without = load("language-meta");
  EXPECT_THAT([&] { without->first_result(batch); }, fails_with("weight'", "meta device"));
  dispatch_model(with_weights, {{"", Place::disk()}});
  load_checkpoint_and_dispatch(without, {{"", Place::disk()}}, {.weights = folder.path()});
  const torch::NoGradGuard no_grad;
  for (const auto& model : {with_weights, without}) {
    EXPECT_TRUE(close(model->first_result(batch), results.at("loss"), kEagerTolerance));
    EXPECT_THROW(model->parameters().front().data_ptr(), c10::Error);
  }
}

}  // namespace
}  // namespace muster::test
