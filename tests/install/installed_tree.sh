#!/usr/bin/env bash
# Uses an installed nybble as another project would. CTest names the test to run, and sets the variables.
set -euo pipefail

prefix=$WORK/moved
libraries=$prefix/$LIBDIR
flags="-Wall -Wextra -Wpedantic -Werror $SANITIZE"

install_and_move() {
  if [[ $BINDIR == /* || $LIBDIR == /* || $INCLUDEDIR == /* ]]; then
    echo "An absolute CMAKE_INSTALL_*DIR would install outside the build folder." >&2
    return 1
  fi
  rm -rf "$WORK"
  DESTDIR='' "$CMAKE" --install "$BUILD" --prefix "$WORK/installed"
  mv "$WORK/installed" "$prefix"
}

c_example_through_pkg_config() {
  if ! command -v pkg-config >/dev/null; then
    echo "Skipped: pkg-config is not installed."
    exit 77
  fi
  # As in a shell, xargs splits the words and honours the backslashes with which pkg-config quotes spaces.
  echo "$flags $(PKG_CONFIG_PATH=$libraries/pkgconfig pkg-config --cflags --libs nybble)" |
    xargs "$CC" -std=c99 -o "$WORK/from_arrays" "$EXAMPLES/from_arrays.c"
  LD_LIBRARY_PATH=$libraries${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH} "$WORK/from_arrays"
}

cpp_example_through_cmake() {
  "$CMAKE" -S "$EXAMPLES" -B "$WORK/examples" -DCMAKE_PREFIX_PATH="$prefix" -DCMAKE_CXX_FLAGS="$flags"
  "$CMAKE" --build "$WORK/examples" --target multiply_layer
  "$WORK/examples/multiply_layer"
}

exports_only_the_c_api() {
  local declared exported
  declared=$(sed -n 's/^NYBBLE_API [^(]*\b\(nybble_[a-z0-9_]*\)(.*/\1/p' "$prefix/$INCLUDEDIR"/nybble/*.h | sort)
  exported=$(nm --dynamic --defined-only "$libraries/libnybble.so" | awk '{print $NF}' | sort)
  [[ -n $declared ]]
  diff <(echo "$declared") <(echo "$exported")
}

loads_without_a_driver() {
  local needed
  needed=$(ldd "$libraries/libnybble.so" | awk '{print $1}')
  echo "$needed"
  [[ $needed == *libc.so* && $needed != *libcuda* && $needed != *libnv* && $needed != *libOpenCL* ]]
}

program_finds_its_library() {
  local found
  found=$(ldd "$prefix/$BINDIR/nybble" | sed -n 's/.*libnybble.* => \(.*\) (0x.*/\1/p')
  [[ $found -ef $libraries/libnybble.so ]]
  "$prefix/$BINDIR/nybble" devices
}

# An empty entry in a search path would load libraries from whatever folder the program is run in.
searches_no_current_folder() {
  local paths
  paths=$(readelf --dynamic "$BUILD/nybble" "$prefix/$BINDIR/nybble" "$BUILD/libnybble.so" | grep -E 'R(UN)?PATH')
  echo "$paths"
  [[ $paths != *'[:'* && $paths != *::* && $paths != *':]'* ]]
}

"$1"
