# Sourced by the other scripts. Runs from the project's root.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
PATH=$PWD/node_modules/.bin:$PATH:$HOME/.cargo/bin:/usr/sbin:/sbin

# install_packages PURPOSE PACKAGE...: installs the Debian packages that are missing, or says how to.
install_packages() {
  local purpose=$1 package missing=() as_root=()
  shift
  for package; do
    [[ $(dpkg-query -Wf '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] || missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  echo "weftnet: installing ${missing[*]} with apt, $purpose"
  # sudo may ask for a password only where someone can type one.
  ((EUID == 0)) || { [[ -t 0 ]] && as_root=(sudo) || as_root=(sudo -n); }
  "${as_root[@]}" apt-get update -qq &&
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -qqy --no-install-recommends "${missing[@]}" >/dev/null &&
    return 0
  echo "weftnet: could not install them. Run this, or your system's equivalent, and try again:" >&2
  echo "  sudo apt-get install ${missing[*]}" >&2
  return 1
}

# conda_environment NAME PACKAGE...: installs from conda-forge into target/conda/NAME, once.
conda_environment() {
  local prefix=$PWD/target/conda/$1 tool
  shift
  [[ ! -e $prefix/.complete ]] || return 0
  tool=$(command -v micromamba mamba conda | head -n 1) || true
  [[ $tool ]] || { echo "weftnet: $* come from conda-forge; install micromamba, mamba or conda" >&2 && return 1; }
  echo "weftnet: installing $* from conda-forge into $prefix"
  rm -rf "$prefix"
  "$tool" create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge "$@" >/dev/null
  touch "$prefix/.complete"
}

# cargo_tool NAME VERSION: builds a program from crates.io into the user's cache, once, and puts it on the PATH.
cargo_tool() {
  local prefix=${XDG_CACHE_HOME:-$HOME/.cache}/weftnet/$1-$2
  PATH=$prefix/bin:$PATH
  [[ ! -x $prefix/bin/$1 ]] || return 0
  echo "weftnet: building $1 $2 into $prefix, which takes a few minutes"
  # Optimising it would take longer than it ever runs.
  cargo install --quiet --debug --locked --config profile.dev.debug=false --config 'profile.dev.package."*".opt-level=0' \
    --root "$prefix" "$1@$2"
}

# Installs libfabric 2, and names it in $libfabric_2.
install_libfabric_2() {
  conda_environment libfabric 'libfabric>=2,<3'
  libfabric_2=$PWD/target/conda/libfabric/lib/libfabric.so.1
}

# Installs the newest Node, and names in $newest_node a folder that has `node` alone. Its environment has other programs
# too, such as an openssl that would hide the system's.
install_newest_node() {
  conda_environment node nodejs
  newest_node=$PWD/target/conda/node/node-alone
  mkdir -p "$newest_node"
  ln -sf ../bin/node "$newest_node"
}

install_node_modules() {
  [[ node_modules/.package-lock.json -nt package-lock.json ]] && return 0
  echo "weftnet: installing the npm packages that the build needs"
  npm ci --ignore-scripts --include=dev --loglevel=error
  touch node_modules/.package-lock.json
}

# Everything that running weftnet from this checkout needs.
set_up() {
  command -v cargo >/dev/null || { echo "weftnet: Rust is needed; see https://rustup.rs" >&2 && return 1; }
  command -v cc >/dev/null || install_packages "to link the addon" gcc libc6-dev
  [[ ${WEFTNET_LIBFABRIC:-} || $(ldconfig -p) == *libfabric.so.1* ]] || install_packages "which weftnet loads" libfabric1
  install_node_modules
  scripts/build
}
