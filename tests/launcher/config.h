#pragma once

#include <nlohmann/json.hpp>

#include "tests/launcher/shell.h"
#include "tests/support/source_tree.h"

namespace muster::test {

/// Runs `muster` for a user with a home folder of their own, on a machine with no GPU.
class AtHome : public testing::Test {
 protected:
  Command muster(const Command& words, const Command& variables = {}) const {
    return Command{"env",
                   "--unset=MUSTER_CONFIG_FILE",
                   "--unset=XDG_CONFIG_HOME",
                   "--unset=XDG_CACHE_HOME",
                   "--unset=HF_HOME",
                   "--unset=NO_COLOR",
                   "TERM=xterm",
                   "CUDA_VISIBLE_DEVICES=",
                   "HOME=" + home.path().string()} +
           variables + Command{program("muster")} + words;
  }

  std::string file_with(const std::string& name, const std::string& text) const {
    write_file(home / name, text);
    return home / name;
  }

  Outcome show(const std::string& file, const Command& flags = {}) const {
    return run(muster(Command{"config", "show", "--json", "--config-file", file} + flags));
  }

  /// Without what tells where they came from.
  static nlohmann::json settings_in(const Outcome& shown) {
    EXPECT_EQ(shown.status, 0) << shown.err;
    auto settings = nlohmann::json::parse(shown.out);
    settings.erase("sources");
    settings.erase("config_file");
    return settings;
  }

  static void expect_settings(const Outcome& shown, const nlohmann::json& expected) {
    const nlohmann::json settings = settings_in(shown);
    for (const auto& [name, value] : expected.items()) EXPECT_EQ(settings.at(name), value) << name;
  }

  template <typename... Parts>
  static void expect_refusal(const Outcome& outcome, const Parts&... parts) {
    EXPECT_EQ(outcome.status, 2);
    EXPECT_EQ(outcome.out, "");
    EXPECT_THAT(lines_of(outcome.err), testing::ElementsAre(mentions(parts...)));
  }

  /// Variables under which nvidia-smi lists three GPUs, and Slurm is installed.
  Command on_a_cluster() const {
    for (const auto& [name, script] :
         {std::pair{"bin/nvidia-smi", "for i in 0 1 2; do echo $i, GPU-a$i, 81920, Big GPU; done"},
          std::pair{"bin/srun", "exit 1"}}) {
      std::filesystem::permissions(file_with(name, std::string("#!/bin/sh\n") + script + "\n"),
                                   std::filesystem::perms::owner_all);
    }
    return {"PATH=" + home / "bin" + ":/usr/bin:/bin", "CUDA_VISIBLE_DEVICES=0,1,2"};
  }

  const TempDir home;
  const std::string own_file = home / ".config/muster/config.toml";
};

}  // namespace muster::test
