# shellcheck shell=bash
# Builds under sanitizers, in a folder of its own.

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
  # A loop with a sanitizer's checks in it cannot be vectorised, whatever its pragma says.
  flags+=" -Wno-pass-failed"
  options+=(-DCMAKE_BUILD_TYPE=Sanitized -DMUSTER_MPI=OFF -DMUSTER_INSTALL=OFF
    -DCMAKE_CXX_FLAGS="$flags -O1 -gline-tables-only -fno-omit-frame-pointer")
  configure_and_build "${@:2}"
}
