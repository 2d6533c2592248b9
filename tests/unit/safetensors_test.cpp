#include <fmt/ranges.h>

#include <bit>

#include "core/io/writer.h"
#include "tests/support/matchers.h"
#include "tests/support/subprocess.h"
#include "tests/support/tensors.h"

namespace muster::test {
namespace {

std::string file_with(const std::string& header, const std::string& data) {
  const auto length = std::bit_cast<std::array<char, 8>>(std::uint64_t{header.size()});
  return std::string(length.begin(), length.end()) + header + data;
}

std::string one_tensor(const std::string& dtype, const std::string& shape,
                       const std::string& offsets) {
  return R"({"t":{"dtype":")" + dtype + R"(","shape":)" + shape + R"(,"data_offsets":)" + offsets +
         "}}";
}

class Safetensors : public testing::Test {
 protected:
  /// A function that loads these bytes.
  auto loading(const std::string& bytes) const {
    write_file(file, bytes);
    return [this] { return load_tensors(file); };
  }

  const TempDir folder;
  const std::string file = folder / "model.safetensors";
};

TEST_F(Safetensors, ReadsAFileWrittenByteByByte) {
  const std::string bytes =
      file_with(one_tensor("I16", "[2,1]", "[0,4]") + "  ", std::string("\x01\x02\xff\xff", 4));
  EXPECT_TRUE(same(loading(bytes)().at("t"), torch::tensor({{513}, {-1}}, torch::kShort)));
}

TEST_F(Safetensors, AHeaderWhoseLengthLooksLikeAPickleIsNone) {
  std::string header = one_tensor("U8", "[1]", "[0,1]");
  header.resize(0x0280, ' ');
  EXPECT_EQ(loading(file_with(header, "\x07"))().at("t").item<int>(), 7);
}

TEST_F(Safetensors, EveryTypeShapeAndNameComesBack) {
  using enum c10::ScalarType;
  TensorMap tensors = {{"scalar", torch::tensor(2.5)},
                       {"", torch::ones({0, 4})},
                       {"\"naïve\"\n\\", torch::rand({3, 5}).t()},
                       {"strided", torch::rand({9}).slice(0, 1, 9, 2)},
                       {"conjugate", torch::randn({3}, ComplexFloat).conj()},
                       {"long", torch::rand({1'100'000})}};
  for (const auto dtype : {Bool, Byte, Char, Short, Int, Long, UInt16, UInt32, UInt64, Half,
                           BFloat16, Double, Float8_e4m3fn, Float8_e5m2}) {
    tensors[c10::toString(dtype)] = torch::arange(7).to(dtype);
  }
  save_tensors(tensors, file);
  expect_close(load_tensors(folder.path()), tensors, 0);
  EXPECT_THAT([&] { save_tensors({{"wide", torch::ones({1}, ComplexDouble)}}, file); },
              fails_with("'wide'", "complex128"));
  expect_close(load_tensors(file), tensors, 0);
}

TEST_F(Safetensors, AFileCutOffAnywhereSaysSo) {
  save_tensors({{"a", torch::rand({5})}, {"b", torch::rand({3})}}, file);
  const std::string whole = read_file(file);
  for (std::size_t size = 0; size < whole.size(); ++size) {
    EXPECT_THAT(loading(whole.substr(0, size)), fails_with(file, "cut off")) << size;
  }
}

TEST_F(Safetensors, OtherBadFilesNameTheirCause) {
  const std::string four(4, '\0');
  const auto ones = [](std::size_t count) { return fmt::format("{}", std::vector<int>(count, 1)); };
  std::string crowd = "{\"t\":0";
  for (int i = 0; i < 200'000; ++i) crowd += fmt::format(",\"{}\":0", i);
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"},
      {"<!DOCTYPE html><html>", "web page"},
      {"just some text", "not a safetensors file"},
      {file_with("{\"t\":", ""), "not valid JSON"},
      {file_with("{\"t\":" + std::string(100'000, '[') + std::string(100'000, ']') + "}", ""),
       "nested more than 32 deep"},
      {file_with(one_tensor("F32", ones(65), "[0,4]"), four), "65 dimensions, more than 64"},
      {file_with("{" + std::string(core::kLargestJsonBytes, ' ') + "}", ""), "more than 100000000"},
      {file_with(one_tensor("F32", ones(2'500'000), "[0,4]"), four), "more than 2500000 values"},
      {file_with(crowd + "}", ""), "more than 200000 tensors"},
      {file_with(one_tensor("F32", "[-1]", "[0,4]"), four), "lacks a valid"},
      {file_with(one_tensor("F4", "[8]", "[0,4]"), four), "the type F4"},
      {file_with(one_tensor("F32", "[2]", "[0,4]"), four), "takes 4 bytes"},
      {file_with(one_tensor("F32", "[4294967296,4294967296]", "[0,0]"), ""), "takes 0 bytes"},
      {file_with(one_tensor("F32", "[1]", "[4,8]"), four + four), "does not follow"},
      {file_with(one_tensor("F32", "[1]", "[0,4]"), four + four), "4 bytes follow"}};
  for (const auto& [bytes, cause] : cases) EXPECT_THAT(loading(bytes), fails_with(file, cause));
}

TEST_F(Safetensors, WhatCouldNotBeLoadedReplacesNothing) {
  const TensorMap good = {{"t", torch::rand({2})}};
  save_tensors(good, file);
  const auto saving = [&](const TensorMap& tensors) {
    return [&] { save_tensors(tensors, file); };
  };
  const auto many = [](int count, std::size_t dimensions) {
    const at::Tensor empty = torch::empty(std::vector<std::int64_t>(dimensions, 0));
    TensorMap tensors;
    for (int i = 0; i < count; ++i) tensors[std::to_string(i)] = empty;
    return tensors;
  };

  EXPECT_THAT(saving(many(200'001, 1)), fails_with("200001 tensors", "several files"));
  EXPECT_THAT(saving(many(1, 65)), fails_with("'0'", "65 dimensions"));
  EXPECT_THAT(saving({{"vast", torch::empty({0, 1L << 31, 1L << 31})}}),
              fails_with("'vast'", "too large"));
  EXPECT_THAT(saving(many(40'000, 64)), fails_with(file, "more than 2500000 values"));
  EXPECT_THAT(saving({{std::string(core::kLargestJsonBytes, 'n'), good.at("t")}}),
              fails_with(file, "more than 100000000", "shorter names"));
  const auto saving_shards = [&] {
    const std::string half(core::kLargestJsonBytes / 2, 'n');
    core::CheckpointWriter(folder.path(),
                           {{half + "a", torch::kByte, {1}}, {half + "b", torch::kByte, {1}}}, 1)
        .publish();
  };
  EXPECT_THAT(saving_shards, fails_with("index.json", "more than 100000000"));
  expect_close(load_tensors(file), good, 0);
}

TEST_F(Safetensors, AShardEndsAtTheMostTensorsThatAFileMayHold) {
  std::vector<core::TensorSpec> specs(200'001, {"", torch::kByte, {0}});
  for (std::size_t i = 0; i < specs.size(); ++i) specs[i].name = std::to_string(i);
  core::CheckpointWriter(folder.path(), specs, 1'000'000).publish();
  EXPECT_EQ(list_tensors(folder.path()).size(), specs.size());
}

TEST_F(Safetensors, AnIndexMayBeSavedByAnyEditorButMustTellTheTruth) {
  const TensorMap tensors = {{"a", torch::rand({2})}, {"b", torch::rand({3})}};
  save_tensors({{"a", tensors.at("a")}}, folder / "one.safetensors");
  // As in the hub's cache.
  const TempDir blobs;
  save_tensors({{"b", tensors.at("b")}}, blobs / "0123");
  std::filesystem::create_symlink(blobs / "0123", folder / "two.safetensors");
  const auto with_index = [&](const std::string& text) {
    write_file(folder / "model.safetensors.index.json", text);
    return [&] { return load_tensors(folder.path()); };
  };
  const auto placing_b = [](const std::string& place) {
    return "{\r\n\"weight_map\": {\"a\": \"./one.safetensors\",\r\n\"b\": \"" + place + "\"}}\r\n";
  };

  expect_close(with_index("\xEF\xBB\xBF" + placing_b("two.safetensors"))(), tensors, 0);
  EXPECT_THAT(with_index(placing_b("three.safetensors")),
              fails_with("three.safetensors", "No such file"));
  EXPECT_THAT(with_index(placing_b("one.safetensors")), fails_with("'b'", "does not hold it"));
  EXPECT_THAT(with_index(placing_b("x/../../two.safetensors")),
              fails_with("inside its own folder"));
  EXPECT_THAT(with_index(placing_b(blobs / "0123")), fails_with("inside its own folder"));
  EXPECT_THAT(with_index(std::string("\xFF\xFE{\0}\0", 6)), fails_with("UTF-16"));
  EXPECT_THAT(with_index("{\"weight_map\": {,}}"), fails_with("not valid JSON", "line 1"));
  EXPECT_THAT(with_index("[]"), fails_with("weight_map"));
  EXPECT_THAT(with_index(std::string(100'000, '[')), fails_with("nested more than 32 deep"));
}

}  // namespace
}  // namespace muster::test
