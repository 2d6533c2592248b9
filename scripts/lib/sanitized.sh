# shellcheck shell=bash
# Builds with clang under sanitizers, in a folder of its own.

export MUSTER_SETUP=conda
source "$(dirname "${BASH_SOURCE[0]}")/setup.sh"
export LSAN_OPTIONS="suppressions='$root/tests/support/leaks.txt':print_suppressions=0"
export UBSAN_OPTIONS=print_stacktrace=1

# build_sanitized address|thread TARGET...
build_sanitized() {
  local flags
  case $1 in
    # LibTorch hides the type information that the check of virtual calls needs.
    address) flags="-fsanitize=address,undefined,fuzzer-no-link -fno-sanitize=vptr -fno-sanitize-recover=all" ;;
    thread) flags=-fsanitize=thread ;;
    *) die "name a sanitizer: address or thread" ;;
  esac
  build=${MUSTER_BUILD_DIR:-$root/build-$1}
  set_up_toolchain
  local clang
  clang=$(conda_env clang "$root/scripts/lib/clang-environment.yml")
  flags+=" '--gcc-install-dir=$(dirname "$("$cxx" -print-libgcc-file-name)")'"
  flags+=" '--sysroot=$("$cxx" -print-sysroot)' --no-default-config -idirafter '$toolchain/include'"
  options=(-DCMAKE_BUILD_TYPE=Sanitized -DMUSTER_MPI=OFF -DMUSTER_INSTALL=OFF
    -DCMAKE_CXX_FLAGS="$flags -O1 -gline-tables-only -fno-omit-frame-pointer"
    -DCMAKE_EXE_LINKER_FLAGS="'-L$toolchain/lib' '-Wl,-rpath,$toolchain/lib'")
  cxx=$clang/bin/clang++
  PATH=$PATH:$clang/bin
  configure_and_build "${@:2}"
}
