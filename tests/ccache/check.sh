#!/usr/bin/env bash
# check.sh CMAKE [FLAG...]: builds a new file in a second checkout, from the cache of a first that is
# gone by then. The headers are empty, so that this takes seconds.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

mkdir -p "$scratch"/include/{torch,fmt}
(cd "$scratch/include" && touch -d yesterday torch/torch.h fmt/format.h fmt/ranges.h)
export CCACHE_DIR=$scratch/ccache CCACHE_NOHASHDIR=1 CCACHE_DEPEND=1
export CCACHE_SLOPPINESS=pch_defines,time_macros,include_file_mtime,include_file_ctime

for name in first second; do
  export CCACHE_BASEDIR=$scratch/$name
  mkdir "$CCACHE_BASEDIR"
  cd "$CCACHE_BASEDIR"
  echo "int $name;" >new.cpp
  cat >CMakeLists.txt <<END
cmake_minimum_required(VERSION 3.25)
project(checkout CXX)
add_library(fmt::fmt-header-only INTERFACE IMPORTED)
add_library(LibTorch::LibTorch INTERFACE IMPORTED)
target_include_directories(LibTorch::LibTorch INTERFACE "$scratch/include")
include("$root/cmake/MusterTargets.cmake")
add_library(new OBJECT new.cpp)
muster_torch_target(new)
END
  "$@" -S . -B build
  "$1" --build build
  cd "$scratch"
  rm -r "$name"
done
