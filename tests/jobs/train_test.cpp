#include "tests/jobs/train.h"

#include "base/network.h"

namespace muster::test {
namespace {

TEST_F(Train, MatchesThePlainProcessFromAFolderAsPublished) {
  TensorMap published = {{"h.0.attn.bias", torch::ones({1, 1, 19, 19})},
                         {"h.0.attn.masked_bias", torch::tensor(-1e4)}};
  for (const auto& [name, tensor] : oracle.before) {
    published[name.substr(name.find('.') + 1)] = tensor;
  }
  save_tensors(published, weights);
  const Command flags = {"--no-shuffle", "--lr", std::to_string(kLearningRate), "--max-grad-norm",
                         std::to_string(kMaxNorm)};
  for (const Command& command :
       {train(flags + share(1)), launch(3) + train(flags + share(3)),
        fsdp(4) + train(flags + share(4) + Command{"--load-mode", "rank0"})}) {
    EXPECT_TRUE(close(losses_of(command), oracle.run.at("losses"), kParityTolerance));
    expect_close(load_tensors(folder / "out"), oracle.after, kParityTolerance);
  }
}

TEST_F(Train, ARunGoesOnFromMeshToMesh) {
  save_tensors(oracle.before, weights);
  const Command flags = {"--no-shuffle",     "--max-grad-norm",      std::to_string(kMaxNorm),
                         "--checkpoint-dir", folder / "checkpoints", "--resume"};
  const auto sliced = [](int ranks) { return Command{"--tp-size", std::to_string(ranks)}; };
  const std::vector<std::pair<Command, int>> meshes = {
      {launch(2) + sliced(2), 1}, {fsdp(3), 3}, {fsdp(6) + sliced(3), 2},
      {launch(4) + sliced(2), 2}, {{}, 1},      {fsdp(4) + sliced(2), 2}};
  for (int steps = 0; const auto& [start, data_ranks] : meshes) {
    const Outcome job =
        run(start + train(flags + share(data_ranks) + Command{"--steps", std::to_string(++steps)}));
    ASSERT_EQ(job.status, 0) << job.err;
    if (steps == 1) {
      EXPECT_THAT(
          job.err,
          mentions("transformer.h.*.attn.c_attn: column-wise, segments [1, 1, 1], 3 blocks"));
    }
  }
  EXPECT_TRUE(close(logged_losses(), oracle.run.at("losses"), kParityTolerance));
  expect_close(load_tensors(folder / "out"), oracle.after, kParityTolerance);

  const Outcome other =
      run(train(flags + share(1) + Command{"--steps", "7", "--optimizer", "sgd"}));
  EXPECT_EQ(other.status, 1);
  EXPECT_THAT(other.err, mentions("AdamW", "SGD"));
}

TEST_F(Train, NewWeightsDoNotDependOnTheMesh) {
  ASSERT_EQ(run(train({"--steps", "0"})).status, 0);
  const TensorMap alone = load_tensors(folder / "out");
  ASSERT_EQ(run(fsdp(4) + Command{"--tp-size", "2"} + train({"--steps", "0"})).status, 0);
  expect_close(load_tensors(folder / "out"), alone, 0);
}

TEST_F(Train, AndSoDoTwoLaunchers) {
  save_tensors(oracle.before, weights);
  const Descriptor reservation = Address::resolve(kLoopback, 0).bind();
  const auto machine = [&](int rank) {
    return launch_machine(rank, 2, 4, Address::local_end(reservation).port()) +
           Command{"--use-fsdp"} +
           train(share(4) + Command{"--no-shuffle", "--max-grad-norm", std::to_string(kMaxNorm)});
  };
  Subprocess second(machine(1));
  EXPECT_TRUE(close(losses_of(machine(0)), oracle.run.at("losses"), kParityTolerance));
  EXPECT_EQ(second.wait().status, 0);
  expect_close(load_tensors(folder / "out"), oracle.after, kParityTolerance);
}

TEST_F(Train, BackEndsForCpusGiveTheSameBits) {
  if (cpu_backends().size() == 1) GTEST_SKIP() << "built without MPI";
  const auto trained = [&](const std::string& backend) {
    EXPECT_EQ(losses_of(fsdp(3) + Command{"--backend", backend} + train(share(3))).numel(), kSteps);
    return load_tensors(folder / "out");
  };
  expect_close(trained("mpi"), trained("shm"), 0);
}

#ifdef __x86_64__
TEST_F(Train, LargeProductsWorkOnAProcessorWithoutAvx512) {
  // Not GELU's tanh form, whose kernel rounds otherwise than LibTorch's.
  write_file(folder / "model/config.json", R"({"model_type": "gpt2", "vocab_size": 256,
      "n_positions": 32, "n_embd": 512, "n_layer": 1, "n_head": 1,
      "activation_function": "gelu"})");
  const auto with = [&](const std::string& matmul) {
    return Command{"env", "ONEDNN_MAX_CPU_ISA=AVX2", "MUSTER_CPU_MATMUL=" + matmul} +
           train(share(1) + Command{"--steps", "2"});
  };
  const torch::Tensor losses = losses_of(with("auto"));
  EXPECT_EQ(losses.numel(), 2);
  EXPECT_TRUE(same(losses, losses_of(with("libtorch"))));
  EXPECT_THAT(run(with("onednn")).err, mentions("cpu_matmul", "AVX-512", "choose auto"));
}
#endif

TEST_F(Train, NewWeightsDependOnTheSeedAndNotOnTheRanks) {
  const auto drawn = [&](const Command& start, const std::string& seed) {
    EXPECT_EQ(losses_of(start + train({"--steps", "0", "--seed", seed})).numel(), 0);
    return load_tensors(folder / "out");
  };
  const TensorMap alone = drawn({}, "5");
  expect_close(drawn(fsdp(3), "5"), alone, 0);
  expect_close(drawn(launch(2), "5"), alone, 0);
  const char* name = "transformer.wte.weight";
  EXPECT_NEAR(alone.at(name).std().item<double>(), 0.02, 0.001);
  EXPECT_FALSE(close(drawn({}, "6").at(name), alone.at(name), 0.01));
}

TEST_F(Train, ShuffledPassesOverTextAreTheSameAtAnyRankCount) {
  std::string text;
  // Only bytes inside the small vocabulary. The rows do not fill their last batch.
  for (int i = 0; text.size() < 500; ++i) text += std::to_string(i * i) + " ABC\r\n";
  write_file(folder / "text.txt", text);
  const Command flags = {"--data", folder / "text.txt", "--seq-len", "16", "--steps", "8"};
  const torch::Tensor alone = losses_of(train(flags + share(1)));
  EXPECT_EQ(alone.numel(), 8);
  EXPECT_TRUE(close(losses_of(fsdp(3) + train(flags + share(3))), alone, kParityTolerance));
}

TEST_F(Train, EachLabelWeighsTheSameHoweverTheyFallOnTheRanks) {
  const torch::Tensor ids = oracle.run.at("ids").slice(0, 0, kGlobalBatch);
  const torch::Tensor labels = ids.clone();
  labels.slice(0, 0, kGlobalBatch / 2).slice(1, 2).fill_(-100);
  save_tensors({{"input_ids", ids.to(torch::kInt)}, {"labels", labels}}, data);
  save_tensors(oracle.before, weights);

  EXPECT_NEAR(losses_of(fsdp(2) + train(share(2) + Command{"--no-shuffle"})).item<double>(),
              plain_loss(ids, labels), kParityTolerance);
}

TEST_F(Train, RowsThatFillTheLastBatchDoNotCount) {
  // Of four ranks, one has a short batch and two have none of their own.
  const torch::Tensor ids = oracle.run.at("ids").slice(0, 0, 3);
  save_tensors({{"input_ids", ids}}, data);
  save_tensors(oracle.before, weights);
  const Command flags = {"--steps", "3", "--max-grad-norm", std::to_string(kMaxNorm)};
  const torch::Tensor whole = losses_of(train(flags + Command{"--batch-size", "3"}));
  const TensorMap trained = load_tensors(folder / "out");
  EXPECT_NEAR(whole[0].item<double>(), plain_loss(ids, ids), kParityTolerance);
  const Command twice = {"--gradient-accumulation-steps", "2"};
  for (const Command& start : {fsdp(4), launch(2), launch(1) + twice, launch(2) + twice}) {
    EXPECT_TRUE(close(losses_of(start + train(flags + Command{"--batch-size", "2"})), whole,
                      kParityTolerance));
    expect_close(load_tensors(folder / "out"), trained, kParityTolerance);
  }
}

TEST_F(Train, AccumulationCheckpointingAndEachWayToReadMatchThePlainProcess) {
  save_tensors(oracle.before, weights);
  const Command settings = {"--gradient-accumulation-steps",
                            "3",
                            "--fsdp-activation-checkpointing",
                            "true",
                            "--gradient-clipping",
                            std::to_string(kMaxNorm)};
  const Command hybrid = {"--fsdp-sharding-strategy", "HYBRID_SHARD", "--fsdp-shard-size", "2"};
  for (const Command& command :
       {launch(2) + settings +
            train({"--no-shuffle", "--batch-size", "4", "--split-batches", "--num-workers", "2"}),
        fsdp(4) + hybrid + settings +
            train({"--no-shuffle", "--batch-size", "1", "--dispatch-batches"})}) {
    const Outcome job = run(command);
    EXPECT_THAT(job.err, testing::IsEmpty());
    EXPECT_TRUE(close(logged_losses(), oracle.run.at("losses"), kParityTolerance));
    expect_close(load_tensors(folder / "out"), oracle.after, kParityTolerance);
  }
}

TEST_F(Train, EvaluatesTracksAndProfilesInHalfPrecision) {
  save_tensors(oracle.before, weights);
  // Seven rows do not divide among the ranks.
  const torch::Tensor ids = oracle.run.at("ids").slice(0, 0, 7);
  save_tensors({{"input_ids", ids}}, folder / "held-out.safetensors");
  const Outcome job =
      run(fsdp(2) + Command{"--mixed-precision", "bf16"} +
          train(share(2) + Command{"--no-shuffle", "--max-grad-norm", std::to_string(kMaxNorm),
                                   "--eval-data", folder / "held-out.safetensors", "--log-with",
                                   "jsonl,tensorboard", "--logging-dir", folder / "runs",
                                   "--profile", folder / "trace.json"}));
  ASSERT_EQ(job.status, 0) << job.err;
  // A bfloat16 has 8 bits, and the losses are near 4.
  EXPECT_TRUE(close(logged_losses(), oracle.run.at("losses"), 0x1p-6));
  EXPECT_FALSE(close(logged_losses(), oracle.run.at("losses"), 1e-6));
  EXPECT_THAT(job.out, mentions("rank 1: ", "a step, over 5", "step 6: held-out loss"));
  EXPECT_GT(nlohmann::json::parse(read_file(folder / "trace.json")).at("traceEvents").size(), 100U);
  EXPECT_GE(std::distance(std::filesystem::directory_iterator(folder / "runs/muster-train"), {}),
            2);

  const auto held_out_loss = [&](const Command& start) {
    const std::string out = run(start + train({"--steps", "1", "--lr", "0", "--batch-size", "2",
                                               "--eval-data", folder / "held-out.safetensors"}))
                                .out;
    return std::stod(out.substr(out.find("held-out loss") + 13));
  };
  EXPECT_NEAR(held_out_loss(fsdp(3)), plain_loss(ids, ids), kParityTolerance);
}

TEST_F(Train, AnUnusedSettingGetsANoticeOrIsRefusedIfItChangesTheResult) {
  const auto with = [&](const Command& setting) {
    return run(Command{"env", "-C", folder.path()} + launch(2) + setting +
               Command{program("muster-example")});
  };
  const Outcome harmless = with({"--activation-checkpointing", "true"});
  EXPECT_EQ(harmless.status, 0);
  EXPECT_EQ(occurrences(harmless.err, "muster::maybe_checkpoint, so it has no effect"), 1U);
  const Outcome refused = with({"--gradient-accumulation-steps", "2"});
  EXPECT_EQ(refused.status, 1);
  EXPECT_THAT(refused.err, mentions("gradient_accumulation_steps is 2", "Accelerator::accumulate"));
}

TEST_F(Train, TheLoraExampleLearns) {
  const Outcome job =
      run(Command{"env", "-C", folder.path()} + fsdp(2) + Command{program("muster-example-lora")});
  ASSERT_EQ(job.status, 0) << job.err;
  const std::vector<std::string> lines = lines_of(job.out);
  EXPECT_LT(std::stod(lines.back().substr(5)), std::stod(lines.front().substr(5)) / 4);
  EXPECT_EQ(load_tensors(folder / "tuned").at("1.base.weight").dtype(), torch::kBFloat16);
}

TEST_F(Train, ShowsProgressAndMemory) {
  EXPECT_THAT(run(fsdp(2) + train(share(2))).out,
              mentions("FSDP on 2 ranks", "step 6/6", "loss", "tokens/s", "left",
                       "rank 1: peak resident memory"));
}

TEST_F(Train, BadWeightsEndTheJobWithOnePlainMessage) {
  save_tensors(oracle.before, weights);
  std::filesystem::resize_file(weights, std::filesystem::file_size(weights) - 1);
  for (const char* mode : {"rank0", "sliced"}) {
    expect_one_plain_message("is cut off", {"--load-mode", mode});
  }
  write_file(weights, "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 548105171\n");
  expect_one_plain_message("Git LFS pointer");
  std::filesystem::rename(weights, folder / "model/pytorch_model.bin");
  expect_one_plain_message("pytorch_model.bin is a Git LFS pointer");
}

TEST_F(Train, BadDataDoesToo) {
  const torch::Tensor ids = oracle.run.at("ids").clone();
  ids[70][3] = kVocabulary;
  save_tensors({{"input_ids", ids}}, data);
  expect_one_plain_message("row 70 has the token id 101, outside the model's vocabulary of 101");
  save_tensors({{"input_ids", torch::zeros({2, 20}, torch::kLong)}}, data);
  expect_one_plain_message("longer than the model's 19 positions");
  save_tensors({{"input_ids", ids * 0}, {"labels", torch::full_like(ids, -100)}}, data);
  expect_one_plain_message("nothing to learn");
  save_tensors({{"tokens", ids}}, data);
  expect_one_plain_message("no input_ids");
  expect_one_plain_message("No such file", {"--data", folder / "absent.txt"});
}

TEST_F(Train, OnlyPlainTextIsBytesAndOnlyForAByteLevelModel) {
  const auto attempt = [&](const std::string& name, const std::string& content,
                           const Command& flags = {}) {
    write_file(folder / name, content + std::string(40, 'A'));
    return run(Command{"env", "MUSTER_PYTHON=absent"} +
               train(Command{"--data", folder / name, "--steps", "1"} + flags))
        .err;
  };
  const auto needs_helper = mentions("needs Python", "pip install", "MUSTER_PYTHON");
  EXPECT_THAT(attempt("a.jsonl", ""), needs_helper);
  EXPECT_THAT(attempt("a.CSV", ""), needs_helper);
  EXPECT_THAT(attempt("a.txt", "\x1f\x8b"), needs_helper);
  EXPECT_THAT(attempt("a.npy", "\x93NUMPY"), needs_helper);
  EXPECT_THAT(attempt("a.bin", std::string("A\0", 2)), mentions("binary data"));
  EXPECT_EQ(attempt("a.txt", ""), "");
  const Command trained_on_bytes = {"--model", folder / "out"};
  EXPECT_EQ(attempt("a.txt", "", trained_on_bytes), "");
  write_file(folder / "out/tokenizer.json", "{}");
  EXPECT_THAT(attempt("a.txt", "", trained_on_bytes), needs_helper);
  save_tensors(oracle.before, weights);
  EXPECT_THAT(attempt("a.txt", ""), needs_helper);
}

TEST_F(Train, RefusesWhatItWouldHaveToIgnore) {
  const torch::Tensor ids = oracle.run.at("ids");
  for (const char* name : {"label", "position_ids"}) {
    save_tensors({{"input_ids", ids}, {name, ids}}, data);
    EXPECT_THAT(run(train()).err, mentions(std::string(name) + ", which would not be used"));
  }
  save_tensors({{"input_ids", ids}}, data);
  write_file(folder / "model/config.json", R"({"model_type": "llama", "vocab_size": 101,
      "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2,
      "max_position_embeddings": 4})");
  EXPECT_THAT(run(train()).err, mentions("longer than the model's 4 positions"));
  write_file(folder / "model/adapter_config.json", "{}");
  EXPECT_THAT(run(train()).err, mentions("adapter_config.json", "PEFT"));
}

TEST_F(Train, RemediesAreForSomeoneWhoHasOnlyFlags) {
  const auto for_authors = testing::ContainsRegex("allow_missing|option|save_state|[Pp]repare");
  TensorMap partial = oracle.before;
  partial.erase("transformer.ln_f.bias");
  save_tensors(partial, weights);
  EXPECT_THAT(run(train()).err,
              testing::AllOf(mentions("ln_f.bias", "--model"), testing::Not(for_authors)));
  std::filesystem::remove(weights);
  EXPECT_THAT(run(train({"--resume-from", folder / "model"})).err,
              testing::AllOf(mentions("--checkpoint-dir"), testing::Not(for_authors)));
  write_file(folder / "model.onnx", "");
  EXPECT_THAT(run(train({"--model", folder / "model.onnx"})).err, mentions("is an ONNX file"));
}

TEST_F(Train, TheOutputHasTheInputsFilesAndNoStaleOnes) {
  const std::vector<std::string> copied = {"tokenizer.json", "additional_chat_templates/a.jinja",
                                           "generation_config.json", "LICENSE"};
  const std::vector<std::string> stale = {"vocab.json", "additional_chat_templates/b.jinja",
                                          "pytorch_model.bin", "adapter_config.json"};
  const std::vector<std::string> own = {"README.md", "tokenizer_notes.txt", "data.bin"};
  write_file(folder / "model/README.md", "new");
  for (const std::string& name : copied) write_file(folder / ("model/" + name), "new");
  for (const std::string& name : stale + own) write_file(folder / ("out/" + name), "old");
  EXPECT_THAT(run(train({"--steps", "0"})).err, mentions("adapter_config.json", "move it away"));
  write_file(folder / "out/config.json", "old");
  ASSERT_THAT(run(train({"--steps", "0"})).out, mentions("removed the outdated", "vocab.json"));
  for (const std::string& name : copied) EXPECT_EQ(read_file(folder / ("out/" + name)), "new");
  for (const std::string& name : own) EXPECT_EQ(read_file(folder / ("out/" + name)), "old");
  for (const std::string& name : stale) {
    EXPECT_FALSE(std::filesystem::exists(folder / ("out/" + name))) << name;
  }
}

TEST_F(Train, TheOutputCostsNeitherTheDataNorACheckpoint) {
  write_file(folder / "out/config.json", "{}");
  const std::string inside = folder / "out/model.safetensors";
  std::filesystem::copy_file(data, inside);
  for (const char* flag : {"--data", "--eval-data"}) {
    EXPECT_THAT(run(train({flag, inside})).err, mentions("would replace or remove " + inside));
  }
  EXPECT_EQ(read_file(inside), read_file(data));
  const Outcome job = run(
      train({"--checkpoint-dir", folder / "saved", "--output", folder / "saved/checkpoint-1/"}));
  EXPECT_THAT(job.err, mentions("the place of a checkpoint"));
  EXPECT_EQ(job.out, "");
}

TEST_F(Train, KeysThatSpeakOfOtherArithmeticMustDoNothing) {
  const auto with = [&](const std::string& keys) {
    auto config = nlohmann::json::parse(kGpt2Json);
    config.update(nlohmann::json::parse(keys));
    write_file(folder / "model/config.json", config.dump());
    return run(train({"--steps", "1"})).err;
  };
  EXPECT_THAT(with(R"({"key_multiplier": 0.5})"), mentions("key_multiplier"));
  EXPECT_THAT(with(R"({"norm_head": true})"), mentions("norm_head"));
  EXPECT_THAT(with(R"({"use_rope": false})"), mentions("use_rope"));
  EXPECT_THAT(with(R"({"model_type": "llama", "architectures": ["Llama4ForCausalLM"]})"),
              mentions("Llama4ForCausalLM"));
  EXPECT_EQ(with(R"({"rope_ratio": 1.0, "norm_head": false, "properties": 3, "byte_level": true})"),
            "");
  EXPECT_THAT(read_file(folder / "out/config.json"), mentions("byte_level"));
}

TEST_F(Train, APathThatCannotBeWrittenIsNamedBeforeTheFirstStep) {
  std::filesystem::create_symlink(folder / "absent/disk", folder / "link");
  for (const char* flag :
       {"--profile", "--metrics", "--output", "--checkpoint-dir", "--logging-dir"}) {
    for (const auto& [path, cause] :
         {std::pair<std::string, std::string>(data, " is not a directory"),
          std::pair<std::string, std::string>(folder / "link", " is a link to nothing")}) {
      const Outcome job = run(
          train({"--log-with", "jsonl", "--logging-dir", folder / "runs", flag, path + "/a/b"}));
      EXPECT_THAT(job.err, mentions(flag, path + cause));
      EXPECT_EQ(job.out, "");
    }
  }
}

TEST_F(Train, AndSoDoBadConfigsAndFlags) {
  expect_one_plain_message("'nan' is not a number", {"--lr", "nan"});
  expect_one_plain_message("cannot write to --output", {"--output", data});
  expect_one_plain_message("--metrics would overwrite", {"--metrics", data});
  expect_one_plain_message("there is no", {"--model", folder / "absent"});
  write_file(folder / "model/config.json", R"({"model_type": "gpt2", "n_layer": 1e9})");
  expect_one_plain_message("10000 at most");
  std::filesystem::resize_file(folder / "model/config.json", std::uint64_t{1} << 40);
  expect_one_plain_message("larger than 16 MiB");
  write_file(folder / "model/config.json", R"({"model_type": 7})");
  expect_one_plain_message(R"("model_type" is 7)");
}

}  // namespace
}  // namespace muster::test
