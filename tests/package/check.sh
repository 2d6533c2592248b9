#!/usr/bin/env bash
# check.sh CHECK CACHE WHEEL is the part of scripts/test-package that runs with the cache folder
# hidden. It needs a mount namespace of its own, and works in the current folder.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
wheel=$PWD/site-packages/torch
zip=$PWD/libtorch

die() {
  echo "test-package: $*" >&2
  exit 1
}

# The official zip has a wheel's files, with CUDA's libraries in its own lib/.
lay_out_zip() {
  mkdir -p "$zip/lib"
  cp -rs "$wheel/include" "$zip"
  ln -s "$wheel"/lib/*.so* "$wheel"/../nvidia/*/lib/*.so* "$zip/lib"
}

# configure FOLDER COMPILER FLAG...
configure() {
  cmake -S "my project" -B "$1" -G Ninja --log-level=WARNING -DCMAKE_CXX_COMPILER="$2" "${@:3}"
}

# is_refused MESSAGE FLAG...
is_refused() {
  local output
  output=$(configure "$(mktemp -d refused.XXX)" g++ "${@:2}" 2>&1 | tr -s ' \n' ' ' || true)
  [[ $output == *"$1"* ]] || die "no error says '$1': $output"
}

# project_trains FOLDER PROGRAM...
project_trains() {
  local programs=("${@:2}") IFS='|'
  cmake --build "$1" --parallel "$JOBS" --target "${programs[@]}"
  ctest --test-dir "$1" --output-on-failure --no-tests=error --tests-regex "${programs[*]}"
}

# programs_train PREFIX: the main job at a small size, with a stop and a resume.
programs_train() {
  local job=("$1/bin/muster" launch --cpu --num-processes 2 --use-fsdp --mixed-precision bf16
    "$1/bin/muster-train" --model "$root/configs/demo" --data "$root/LICENSE" --checkpoint-dir saved
    --resume --output model)
  rm -rf saved model
  "${job[@]}" --steps 2
  "${job[@]}" --steps 4
  [[ -d saved/checkpoint-2 && -d saved/checkpoint-4 ]] || die "the job did not save twice"
  "$1/bin/muster" estimate-memory model | grep -F ' parameters'
}

# reads_text PREFIX: a byte-level model, from JSON Lines to an answer.
reads_text() {
  printf '{"prompt": "a", "completion": "%s"}\n' b c >rows.jsonl
  "$1/bin/muster" launch --cpu --num-processes 2 --use-fsdp "$1/bin/muster-train" --model model \
    --data rows.jsonl --lora-rank 2 --output adapter
  "$1/bin/muster-infer" --model model --adapter adapter --prompt a --max-new-tokens 2 --output answers.jsonl
  grep -F '"text"' answers.jsonl
}

# What scripts/build and `cmake --install` give, which has its own LibTorch.
installed() {
  local prefix="$PWD/moved away" file errors
  mv installed "$prefix"
  for file in bash-completion/completions/muster zsh/site-functions/_muster doc/muster/{LICENSE,apps/examples/export.py}; do
    [[ -s $prefix/share/$file ]] || die "the installation lacks $file"
  done
  if grep -rF -e "$root" -e "$cache" "$prefix"/lib*/cmake; then
    die "the package points into the checkout or the cache"
  fi
  if grep -rE --exclude=mpi.h '#include +("|<(fmt|nlohmann|CLI|toml|yaml|mpi|nccl|xxh))' "$prefix/include"; then
    die "a public header shows a private dependency"
  fi
  programs_train "$prefix"
  MUSTER_PYTHON=$PWD/text/bin/python reads_text "$prefix"
  "$prefix/bin/muster" test --cpu --num-processes 2
  "$prefix/bin/muster" test --cpu --num-processes 2 --backend mpi

  is_refused "has another C++ ABI" -DCMAKE_PREFIX_PATH="$prefix" -DCMAKE_CXX_FLAGS=-D_GLIBCXX_USE_CXX11_ABI=0
  configure with-gcc g++ -DCMAKE_PREFIX_PATH="$prefix"
  project_trains with-gcc minimal manual
  cmake --build with-gcc --target tune
  errors=$(cmake --build with-gcc --target wrong 2>&1 || true)
  [[ $(grep -c 'error: .*prepare() takes' <<<"$errors") == 3 && $(wc -l <<<"$errors") -lt 40 ]] ||
    die "three wrong calls of prepare do not give three short errors: $errors"
}

# An archive that was built for a LibTorch of the user's, which has moved since.
packed() {
  mkdir unpacked other-torch
  tar -xzf muster-*.tar.gz -C unpacked --strip-components=1
  echo "set(CMAKE_CXX_COMPILER_VERSION 9)" >old.cmake
  is_refused "This Muster needs GCC" -DCMAKE_PREFIX_PATH="$PWD/unpacked;$wheel" \
    -DCMAKE_PROJECT_INCLUDE="$PWD/old.cmake"
  mkdir -p other-torch/include/torch/{headeronly,csrc/api/include/torch}
  touch other-torch/include/torch/csrc/api/include/torch/torch.h
  printf '#define TORCH_VERSION_%s\n' 'MAJOR 2' 'MINOR 99' 'PATCH 0' >other-torch/include/torch/headeronly/version.h
  is_refused "other-torch has 2.99.0" -DCMAKE_PREFIX_PATH="$PWD/unpacked;$PWD/other-torch;$wheel"

  configure with-clang clang++ -DCMAKE_PREFIX_PATH="$PWD/unpacked;$wheel"
  project_trains with-clang minimal
  lay_out_zip
  LD_LIBRARY_PATH=$zip/lib programs_train "$PWD/unpacked"
  tar -xzf muster-*.tar.gz -C "$zip" --strip-components=1
  "$zip/bin/muster" test --cpu --num-processes 2
}

installed_and_packed() {
  installed
  packed
}

through_fetch_content() {
  lay_out_zip
  configure fetching "${CXX:-g++}" -DCMAKE_PREFIX_PATH="$zip" -DMUSTER_NCCL=OFF \
    -DMUSTER_GIT_URL="file://$root" -DMUSTER_GIT_TAG="$(git -C "$root" rev-parse HEAD)"
  cmake --build fetching --parallel "$JOBS" -- -k 0
  project_trains fetching minimal manual
  programs_train "$PWD/fetching/_deps/muster-build"
}

in_conda_environment() {
  programs_train "$PWD/env"
  reads_text "$PWD/env"
  PATH=$PWD/env/bin:$PATH muster test --cpu --num-processes 2 --backend mpi
  configure with-gcc g++ -DCMAKE_PREFIX_PATH="$PWD/env"
  project_trains with-gcc minimal
}

cache=$2
if [[ -n $3 ]]; then
  mkdir site-packages
  mount --bind "$3/.." site-packages
fi
if [[ -d $cache/envs/text ]]; then
  # It stands for a Python of the user's.
  mkdir text
  mount --bind "$cache/envs/text" text
fi
mount -t tmpfs none "$cache"
export XDG_CACHE_HOME=$PWD/cache
mkdir "my project"
cp "$root"/tests/package/{CMakeLists.txt,wrong.cpp} "$root"/apps/examples/{minimal,manual,tune}.cpp "my project"
"$1"
