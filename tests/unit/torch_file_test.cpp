#include <fmt/format.h>

#include <bit>
#include <filesystem>
#include <random>

#include "core/io/checkpoint.h"
#include "tests/support/matchers.h"
#include "tests/support/subprocess.h"
#include "tests/support/tensors.h"

namespace muster::test {
namespace {

class TorchFile : public testing::Test {
 protected:
  /// A file that PyTorch wrote, through make.py in that folder.
  static std::filesystem::path fixture(const std::string& name) {
    // The compiler may have been given this file's path from the build folder.
    const auto build = std::filesystem::path(program("muster")).parent_path().parent_path();
    return (build / __FILE__).parent_path() / "../fixtures/pytorch" / name;
  }

  static torch::Tensor weight() { return torch::arange(6.0).view({2, 3}); }

  /// A function that loads these bytes.
  auto loading(const std::string& bytes) const {
    std::filesystem::remove(file);  // Some file systems sync a file that is overwritten.
    write_file(file, bytes);
    return [this] { return load_tensors(file); };
  }

  static std::string number(std::int64_t value, std::size_t bytes) {
    return {std::bit_cast<std::array<char, 8>>(value).data(), bytes};
  }

  static std::string repeat(const std::string& text, int times) {
    std::string all;
    for (int i = 0; i < times; ++i) all += text;
    return all;
  }

  // Pickle opcodes, as Python 2 writes them.

  static std::string text(const std::string& value) {
    return "T" + number(std::ssize(value), 4) + value;
  }

  static std::string integers(const std::vector<std::int64_t>& values) {
    std::string all;
    for (const std::int64_t value : values) all += fmt::format("I{}\n", value);
    return all;
  }

  /// On the one storage of `legacy`.
  static std::string tensor(std::int64_t offset, const std::vector<std::int64_t>& shape,
                            const std::vector<std::int64_t>& strides,
                            const std::string& view = "N") {
    return fmt::format(
        "ctorch._utils\n_rebuild_tensor\n(({}ctorch.cuda\nByteStorage\n{}{}{}{}tQ{}"
        "({}t({}ttR",
        text("storage"), text("key"), text("cuda:0"), integers({6}), view, integers({offset}),
        integers(shape), integers(strides));
  }

  /// A file of the older format with this pickle and, if it uses one, a storage of the bytes 0
  /// to 5.
  static std::string legacy(const std::string& opcodes) {
    const std::string start = read_file(fixture("gpu-legacy.bin"));
    const std::string preamble = start.substr(0, start.find("uu.") + 3);
    const std::string storages =
        "]" + text("key") + "a." + number(6, 8) + std::string("\0\1\2\3\4\5", 6);
    const bool has_storage = opcodes.find("Storage") != std::string::npos;
    return preamble + "\x80\x02" + opcodes + ".\x80\x02" + (has_storage ? storages : "].");
  }

  static std::string dict_of(const std::string& value) {
    return legacy("}" + text("t") + value + "s");
  }

  const TempDir folder;
  const std::string file = folder / "pytorch_model.bin";
};

TEST_F(TorchFile, EveryFormatProtocolTypeAndLayoutGivesWhatPythonSaved) {
  const TensorMap expected = load_tensors(fixture("expected.safetensors"));
  ASSERT_EQ(expected.size(), 37);
  std::vector<std::string> names = {"zip64.bin", "sharded", "sharded/pytorch_model.bin.index.json"};
  for (int protocol = 2; protocol <= 5; ++protocol) {
    names.push_back(fmt::format("protocol{}.bin", protocol));
    names.push_back(fmt::format("protocol{}-legacy.bin", protocol));
  }
  for (const std::string& name : names) {
    SCOPED_TRACE(name);
    expect_close(load_tensors(fixture(name)), expected, 0);
  }
}

TEST_F(TorchFile, TypesThatSafetensorsLacksLoadToo) {
  using enum c10::ScalarType;
  expect_close(load_tensors(fixture("rare-types.bin")),
               {{"complex32", weight().to(ComplexHalf)},
                {"complex128", weight().to(ComplexDouble)},
                {"float8_e4m3fnuz", weight().to(Float8_e4m3fnuz)},
                {"float8_e5m2fnuz", weight().to(Float8_e5m2fnuz)}},
               0);
}

TEST_F(TorchFile, TensorsFromAGpuNeedNone) {
  for (const char* name : {"gpu.bin", "gpu-legacy.bin"}) {
    ASSERT_THAT(read_file(fixture(name)), mentions("cuda:1"));
    expect_close(load_tensors(fixture(name)), {{"weight", weight()}}, 0);
  }
}

TEST_F(TorchFile, NestedTensorsAreNamedByTheirPath) {
  for (const char* name : {"training.pt", "training.pth"}) {
    expect_close(load_tensors(fixture(name)),
                 {{"state_dict.weight", weight()},
                  {"optimizer.state.0.exp_avg", weight() + 1},
                  {"history.1", weight() + 2}},
                 0);
  }
}

TEST_F(TorchFile, ByteArraysAndComplexNumbersArePassedOver) {
  for (const char* name : {"builtins2.bin", "builtins4.bin"}) {
    expect_close(load_tensors(fixture(name)), {{"weight", weight()}}, 0);
  }
}

TEST_F(TorchFile, AFileThatWasSavedWithNoChecksumsLoads) {
  expect_close(load_tensors(fixture("no-checksums.bin")), {{"weight", weight()}}, 0);
}

TEST_F(TorchFile, PythonTwosOrderedDictAndAViewOfAStorageLoad) {
  const std::string view = "(" + text("view") + integers({2, 4}) + "t";
  const std::string pair = "](" + text("t") + tensor(1, {3}, {1}, view) + "e";
  const std::string bytes = legacy("ccollections\nOrderedDict\n]" + pair + "a\x85R");
  expect_close(loading(bytes)(), {{"t", torch::tensor({3, 4, 5}, torch::kByte)}}, 0);
  EXPECT_THAT(loading(dict_of(tensor(2, {3}, {1}, view))), fails_with("past the 4 bytes"));
}

TEST_F(TorchFile, AFolderIsSearchedInTheOrderOfTransformers) {
  const auto load = [&] { return load_tensors(folder.path()); };
  EXPECT_THAT(load, fails_with("model.safetensors,", "pytorch_model.bin.index.json"));
  std::filesystem::copy(fixture("sharded"), folder.path());
  EXPECT_TRUE(load().contains("transposed"));
  std::filesystem::copy(fixture("gpu.bin"), file);
  EXPECT_TRUE(load().contains("weight"));
  save_tensors({{"safe", weight()}}, folder / "model.safetensors");
  EXPECT_TRUE(load().contains("safe"));
}

TEST_F(TorchFile, AnyRunOfAnyLayoutIsReadInRowMajorOrder) {
  // Several times the reader's buffer.
  const torch::Tensor all = torch::arange(3'000'000, torch::kInt);
  write_file(file, {static_cast<const char*>(all.const_data_ptr()), all.nbytes()});
  const auto input = std::make_shared<InputFile>(file);
  std::mt19937 random(0);  // NOLINT(bugprone-random-generator-seed): the test must repeat.
  for (const torch::Tensor& view :
       {all.view({100, 30'000}).t(), all.view({30, 100, 1, 1000}).permute({2, 0, 3, 1}),
        all.view({300, -1}).slice(1, 5, 8), all.slice(0, 1, std::nullopt, 2),
        all.view({3, 1, -1}).slice(2, 9, 999).expand({3, 70, 990})}) {
    const core::StoredTensor stored{{"t", torch::kInt, view.sizes().vec()},
                                    input,
                                    static_cast<std::uint64_t>(view.storage_offset()) * 4,
                                    view.strides().vec()};
    const torch::Tensor flat = view.reshape(-1);
    for (std::int64_t first = 0, count = flat.numel(); count > 0; count /= 7) {
      // Half of the runs convert the type on the way.
      const torch::Tensor out = torch::empty({count}, count % 2 == 0 ? torch::kInt : torch::kLong);
      core::read_elements(stored, first, out);
      EXPECT_TRUE(out.equal(flat.narrow(0, first, count).to(out.dtype()))) << first << "+" << count;
      first = std::uniform_int_distribution<std::int64_t>(0, flat.numel() - (count / 7))(random);
    }
  }
}

TEST_F(TorchFile, AnArchiveOfLibTorchsHasItsModulesTensors) {
  const TempDir place;
  const torch::nn::Sequential model(torch::nn::Linear(3, 4), torch::nn::ReLU(),
                                    torch::nn::BatchNorm1d(4));
  model->named_buffers()["2.running_mean"].normal_();
  torch::save(model, place / "model.pt");
  expect_close(load_tensors(place / "model.pt"), state_of(*model), 0);
  const std::vector<torch::Tensor> list = {torch::arange(3), torch::eye(2).t()};
  torch::save(list, place / "list.pt");
  expect_close(load_tensors(place / "list.pt"), {{"0", list[0]}, {"1", list[1]}}, 0);
}

TEST_F(TorchFile, WhatIsNoStateDictIsRefusedWithARemedy) {
  const std::vector<std::array<std::string, 3>> cases = {
      {"command.bin", "posix.mkdir", "runs nothing"},
      {"command-legacy.bin", "posix.mkdir", "runs nothing"},
      {"module.bin", "torch.nn.modules.linear.Identity", "model.state_dict()"},
      {"module-legacy.bin", "torch.nn.modules.linear.Identity", "model.state_dict()"},
      {"big-endian.bin", "from a big-endian", "save it again"},
      {"big-endian-legacy.bin", "from a big-endian", "save it again"},
      {"compressed.bin", "is compressed", "save it again"},
      {"tensor.pt", "holds no dict", "save a dict"},
      {"sparse.bin", "_rebuild_sparse_tensor", "to_dense()"},
      {"meta.bin", "meta device", "load the weights"},
      {"conjugate.bin", "'weight'", "resolve_conj()"},
      {"same-name.bin", "'a.b'", "rename"}};
  for (const auto& [name, cause, remedy] : cases) {
    EXPECT_THAT(loading(read_file(fixture(name))), fails_with(file, cause, remedy)) << name;
  }
  EXPECT_FALSE(std::filesystem::exists("made-by-a-pickle"));
}

TEST_F(TorchFile, OtherBadFilesNameTheirCause) {
  constexpr std::int64_t kHuge = std::int64_t{1} << 62;
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"},
      {"<!DOCTYPE html><html>", "web page"},
      {"just some text", "neither safetensors nor from torch.save"},
      {"\x80\x02}.", "neither safetensors nor from torch.save"},
      {std::string(257, ' ') + "ustar", "tar archive"},
      {legacy("\x80\x06}"), "protocol 6"},
      {legacy("cos\nsys\x1btem\n"), R"(os.sys\x1btem)"},
      {legacy("h\x07"), "a value that it lacks"},
      {legacy("}r\xff\xff\xff\xff"), "memo slot"},
      {dict_of(tensor(1, {6}, {1})), "'t' reaches past the 6 bytes"},
      {dict_of(tensor(kHuge, {}, {})), "reaches past"},
      {dict_of(tensor(0, {5}, {kHuge})), "reaches past"},
      {dict_of(tensor(0, {3, 3}, {kHuge, kHuge})), "reaches past"},
      {dict_of(tensor(5, {2}, {-1})), "'t' is invalid"},
      {dict_of(tensor(0, {2, 3}, {1})), "'t' is invalid"},
      {dict_of(tensor(0, {kHuge, 4}, {0, 0})), "'t' is invalid"},
      {legacy("}N" + tensor(0, {}, {}) + "s"), "neither text nor a whole number"}};
  for (const auto& [bytes, cause] : cases) EXPECT_THAT(loading(bytes), fails_with(file, cause));
}

TEST_F(TorchFile, ASmallFileCannotAskForEndlessTimeOrMemory) {
  const std::string list_of_one_tensor = "](" + tensor(0, {}, {}) + "q\x01";
  const std::vector<std::pair<std::string, std::string>> cases = {
      {dict_of("N" + std::string(500'000, '\x85')), "64 levels of nesting"},
      {dict_of("]q\x01h\x01"
               "a"),
       "64 levels of nesting"},
      {dict_of("N" + repeat("q\x01h\x01\x86", 50)), "8000000 values"},
      {dict_of("N" + repeat("q\x01", 8'000'000)), "8000000 steps"},
      {dict_of(list_of_one_tensor + repeat("h\x01", 200'000) + "e"), "200000 tensors"},
      {legacy("}" + text(std::string(1001, 'n')) + tensor(0, {}, {}) + "s"), "1000 bytes in a"},
      {dict_of(tensor(0, {1'000'000, 1'000'000}, {0, 0})), "over 1000 times its size"}};
  for (const auto& [bytes, cause] : cases) EXPECT_THAT(loading(bytes), fails_with(file, cause));

  const auto load = loading(legacy("X" + number(200'000'000, 4)));
  std::filesystem::resize_file(file, 300'000'000);
  EXPECT_THAT(load, fails_with("more than 100000000 bytes"));
}

TEST_F(TorchFile, AFileCutOffAnywhereSaysSo) {
  for (const char* name : {"gpu.bin", "gpu-legacy.bin"}) {
    const std::string whole = read_file(fixture(name));
    const auto load = loading(whole);
    for (std::size_t size = whole.size(); size-- > 0;) {
      std::filesystem::resize_file(file, size);
      ASSERT_THAT(load, fails_with(file, "cut off")) << name << " at " << size;
    }
  }
}

TEST_F(TorchFile, NoFlippedBitOfAZipFileChangesWhatLoads) {
  const std::string whole = read_file(fixture("gpu.bin"));
  int refused = 0;
  for (std::size_t i = 0; i < whole.size(); ++i) {
    std::string bytes = whole;
    bytes[i] = static_cast<char>(bytes[i] ^ (1 << (i % 8)));
    try {
      expect_close(loading(bytes)(), {{"weight", weight()}}, 0);
    } catch (const Error&) {
      ++refused;
    }
  }
  EXPECT_GT(refused, 200);
}

TEST_F(TorchFile, ReadersOfOneFileDivideItsChecksums) {
  std::string bytes = read_file(fixture("gpu.bin"));
  const torch::Tensor values = weight();
  bytes.at(bytes.find(static_cast<const char*>(values.const_data_ptr()), 0, values.nbytes())) ^= 1;
  write_file(file, bytes);
  const core::Checkpoint checkpoint = core::Checkpoint::open(file);
  int refusals = 0;
  for (std::size_t part = 0; part < 3; ++part) {
    try {
      checkpoint.verify(part, 3);
    } catch (const Error&) {
      ++refusals;
    }
  }
  EXPECT_EQ(refusals, 1);
  write_file(folder / "copy.bin", bytes);
  EXPECT_EQ(core::Checkpoint::open(file).identity(), checkpoint.identity());
  EXPECT_NE(core::Checkpoint::open(folder / "copy.bin").identity(), checkpoint.identity());
}

TEST_F(TorchFile, ADamagedFileEitherLoadsOrGivesOurError) {
  std::mt19937 random(0);  // NOLINT(bugprone-random-generator-seed): the test must repeat.
  for (const char* name :
       {"protocol2.bin", "protocol4-legacy.bin", "zip64.bin", "gpu.bin", "training.pth"}) {
    const std::string whole = read_file(fixture(name));
    int refused = 0;
    for (int round = 0; round < 600; ++round) {
      std::string bytes = whole;
      for (int change = 0; change <= round % 3; ++change) {
        // A byte from elsewhere in the file is often an opcode.
        const char other =
            round % 2 == 0 ? whole[random() % whole.size()] : static_cast<char>(random());
        bytes[random() % bytes.size()] = other;
      }
      try {
        loading(bytes)();
      } catch (const Error&) {
        ++refused;
      }
    }
    EXPECT_GT(refused, 100) << name;
  }
}

}  // namespace
}  // namespace muster::test
