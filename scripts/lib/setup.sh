# shellcheck shell=bash
# Shared by the scripts: finds or installs what they need, under the user's cache folder.
#
#   MUSTER_SETUP      conda, system or installed; by default conda where there is a conda tool
#   MUSTER_TORCH      the folder of a LibTorch of your own, to build with the system's compiler
#   MUSTER_BUILD_DIR  the build folder; by default build/
#   MUSTER_JOBS       compilers to run at once; by default what cores and memory allow

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
cache=${XDG_CACHE_HOME:-$HOME/.cache}/muster
[[ -z ${MUSTER_BUILD_DIR:-} ]] || MUSTER_BUILD_DIR=$(realpath -m "$MUSTER_BUILD_DIR")
[[ -z ${MUSTER_TORCH:-} ]] || MUSTER_TORCH=$(realpath -m "$MUSTER_TORCH")
build=${MUSTER_BUILD_DIR:-$root/build}
# For CMake.
options=()
# The user's own settings must not change what the scripts run.
for name in "${!MUSTER_@}"; do
  [[ $name =~ ^MUSTER_(SETUP|TORCH|BUILD_DIR|JOBS)$ ]] || unset "$name"
done
export MUSTER_CONFIG_FILE=none

die() {
  echo "${0##*/}: $*" >&2
  exit 1
}

conda_tool() {
  local tool
  for tool in micromamba "${MAMBA_EXE:-}" mamba conda "${CONDA_EXE:-}"; do
    if [[ -n $tool ]] && type -P "$tool"; then return; fi
  done
  return 1
}

# install_once PREFIX COMMAND...: runs the command unless it has already filled the prefix.
install_once() {
  local prefix=$1
  shift
  mkdir -p "$cache/envs"
  (
    flock 9
    [[ ! -e $prefix/.complete ]] || exit 0
    echo "Installing ${prefix##*/} into $cache/envs (once) ..."
    rm -rf "$prefix"
    "$@" || die "could not install ${prefix##*/}; the installer's message is above"
    touch "$prefix/.complete"
  ) 9>"$prefix.lock" >&2
}

# conda_env NAME FILE: prints the prefix of the environment that the file describes. The prefix
# carries a hash of the file, so a changed pin gives a new environment.
conda_env() {
  local tool prefix create
  tool=$(conda_tool) || die "the $1 environment needs micromamba, mamba or conda on the PATH"
  prefix=$cache/envs/$1-$(grep -v '^ *#' "$2" | sha256sum | cut -c1-12)
  case ${tool##*/} in
    micromamba) create=("$tool" create --root-prefix "${MAMBA_ROOT_PREFIX:-$cache/mamba}" --yes) ;;
    *) create=(env CONDA_ALWAYS_YES=true MAMBA_ALWAYS_YES=true "$tool" env create) ;;
  esac
  install_once "$prefix" "${create[@]}" --quiet --prefix "$prefix" --file "$2" || return
  echo "$prefix"
}

install_debian_packages() {
  local wanted=("$@") missing=() package as_root=()
  if ! type -P dpkg-query >/dev/null; then
    echo "This is not a Debian system. The build needs its equivalents of: ${wanted[*]}" >&2
    return
  fi
  for package in "${wanted[@]}"; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] ||
      missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  if ((EUID != 0)); then
    sudo -n true 2>/dev/null ||
      die "install micromamba, or have root run: apt-get install ${missing[*]}"
    as_root=(sudo -n)
  fi
  # Two scripts may get here at once, and apt-get does not wait for its own locks.
  mkdir -p "$cache"
  flock "$cache/apt.lock" "${as_root[@]}" apt-get update -qq
  flock "$cache/apt.lock" "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -y -qq --no-install-recommends "${missing[@]}" >&2
}

install_wheel() {
  PATH=/usr/bin:$PATH python3 -m venv "$1" && "$1/bin/pip" install --quiet --no-compile "${@:2}"
}

# torch_of PYTHON: prints the folder of its PyTorch, without the seconds that importing it takes.
torch_of() {
  "$1" -c 'import importlib.util as u; print(u.find_spec("torch").submodule_search_locations[0])' \
    2>/dev/null || die "$1 has no PyTorch; install it, or choose another MUSTER_SETUP"
}

# Sets `toolchain` (where LibTorch is) and `cxx`, and puts the build tools on the PATH.
set_up_toolchain() {
  local route=${MUSTER_SETUP:-} venv=$cache/envs/torch-2.11.0-cu13
  if [[ -z $route ]]; then
    if [[ -z ${MUSTER_TORCH:-} ]] && conda_tool >/dev/null; then route=conda; else route=system; fi
  fi
  if [[ -n ${MUSTER_TORCH:-} ]]; then
    [[ $route != conda ]] || die "the conda set-up brings its own LibTorch; unset MUSTER_TORCH"
    [[ -e $MUSTER_TORCH/lib/libtorch_cpu.so ]] ||
      die "MUSTER_TORCH is $MUSTER_TORCH, which has no lib/libtorch_cpu.so. Name an unpacked" \
        "LibTorch, a conda environment that has one, or the folder site-packages/torch."
  fi
  case $route in
    conda)
      toolchain=$(conda_env build "$root/environment.yml")
      PATH=$toolchain/bin:$PATH
      cxx=$toolchain/bin/clang++
      # With the older tag, another LibTorch on LD_LIBRARY_PATH does not take the place of this one.
      options+=(-DCMAKE_C_COMPILER="$toolchain/bin/clang" -DCMAKE_LINKER_TYPE=LLD
        -DCMAKE_{EXE,SHARED,MODULE}"_LINKER_FLAGS=-Wl,--disable-new-dtags")
      ;;
    system)
      install_debian_packages g++ cmake ninja-build ccache libcli11-dev libfmt-dev \
        nlohmann-json3-dev libtomlplusplus-dev libyaml-cpp-dev libgtest-dev libgmock-dev \
        libhwloc-dev libxxhash-dev libsodium-dev libopenmpi-dev openmpi-bin libzmq3-dev \
        cppzmq-dev python3-venv
      # The other two hold the headers that the wheel's own CUDA headers include.
      [[ -n ${MUSTER_TORCH:-} ]] || install_once "$venv" install_wheel "$venv" torch==2.11.0 \
        'nvidia-cuda-crt==13.0.*' 'nvidia-cuda-cccl==13.0.*'
      toolchain=${MUSTER_TORCH:-$(torch_of "$venv/bin/python")}
      ;;
    installed)
      toolchain=${MUSTER_TORCH:-$(torch_of python3)}
      [[ ! -d $root/offline ]] || options+=(-DMUSTER_OFFLINE_DIR="$root/offline")
      ;;
    *) die "MUSTER_SETUP is '$route'; use conda, system or installed" ;;
  esac
  if [[ $route != conda ]]; then
    cxx=$(type -P "${CXX:-g++}") || die "there is no C++ compiler called ${CXX:-g++}"
    # Each compiler has warnings of its own, which must not stop a user. A script's own choice wins.
    options=(-DMUSTER_WARNINGS_AS_ERRORS=OFF "${options[@]}")
  fi
  options=(-DMUSTER_BUNDLE_FROM="$cache" "${options[@]}")
  export CCACHE_DIR=${CCACHE_DIR:-$cache/ccache} CCACHE_BASEDIR=$root CCACHE_NOHASHDIR=1
  export CCACHE_SLOPPINESS=pch_defines,time_macros,include_file_mtime,include_file_ctime
  export CCACHE_DEPEND=1
}

# A compiler that has LibTorch's headers open takes up to 2 GiB.
job_count() {
  local by_memory cores
  by_memory=$(awk '/^MemAvailable/ { print int($2 / 2097152) }' /proc/meminfo)
  cores=$(env -u OMP_NUM_THREADS nproc)
  echo "${MUSTER_JOBS:-$((by_memory < 1 ? 1 : by_memory < cores ? by_memory : cores))}"
}

# build_targets TARGET...: sets up, configures and builds.
build_targets() {
  set_up_toolchain
  configure_and_build "$@"
}

configure_and_build() (
  local choice="$root $toolchain $cxx ${options[*]}"
  # Two scripts may get here at once, and Ninja has no lock of its own.
  mkdir -p "$build"
  exec 9>"$build/.lock"
  flock 9
  if [[ $(cat "$build/.toolchain" 2>/dev/null) != "$choice" ]]; then
    cmake --fresh -S "$root" -B "$build" -G Ninja --log-level=WARNING "${options[@]}" \
      -DCMAKE_PREFIX_PATH="$toolchain" -DCMAKE_CXX_COMPILER="$cxx" \
      -DCMAKE_CXX_COMPILER_LAUNCHER="$(type -P ccache)" >&2
    echo "$choice" >"$build/.toolchain"
  fi
  cmake --build "$build" --parallel "$(job_count)" --target "$@" >&2
)

# Sets `peers` to the environment that holds PyTorch, Accelerate and Transformers.
set_up_peers() {
  peers=$(conda_env peers "$root/tests/peers/environment.yml")
}

# Makes envs/text the Python in which build/bin/muster-text looks for Transformers.
set_up_text() {
  local prefix list=$root/apps/text/requirements.txt
  [[ ${MUSTER_SETUP:-} != installed ]] || return 0
  if [[ ${MUSTER_SETUP:-} != system ]] && conda_tool >/dev/null; then
    prefix=$(conda_env text "$root/apps/text/environment.yml")
  else
    install_debian_packages python3-venv
    prefix=$cache/envs/text-$(sha256sum <"$list" | cut -c1-12)
    install_once "$prefix" install_wheel "$prefix" --compile --requirement "$list"
  fi
  ln -sfn "$prefix" "$cache/envs/text"
}

lint_prefix() { conda_env lint "$root/scripts/lib/lint-environment.yml"; }

# run_clang_tidy PATTERN: checks the built sources whose names match.
run_clang_tidy() {
  set_up_peers
  "$peers/bin/python" "$root/scripts/lib/tidy.py" --tool "$(lint_prefix)/bin/clang-tidy" \
    --compiler "$cxx" --build "$build" --cache "$cache/tidy" --jobs "$(job_count)" "$@"
}
