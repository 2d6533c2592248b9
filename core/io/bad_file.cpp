#include "core/io/bad_file.h"

#include "base/fail.h"

namespace muster::core {

void refuse_damaged(const InputFile& file, std::string_view cause) {
  fail("{} is damaged: {}; download or copy it again", file.path().string(), cause);
}

void refuse_cut_off(const InputFile& file, std::uint64_t needed_bytes) {
  fail("{} is cut off: it has {} bytes, and needs at least {}; download or copy it again",
       file.path().string(), file.size(), needed_bytes);
}

void refuse_stand_ins(const InputFile& file) {
  const std::string start = file.read_text(0, 64);
  if (start.find("version https://git-lfs") != std::string::npos) {
    fail("{} is a Git LFS pointer, not the file itself; run `git lfs pull` in its repository",
         file.path().string());
  }
  if (start.starts_with("<!") || start.starts_with("<html")) {
    fail("{} is a web page, not the file itself; download it again from its direct link",
         file.path().string());
  }
}

}  // namespace muster::core
