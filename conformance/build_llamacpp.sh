#!/bin/sh
# Build llama-server in the source folder that the first argument names.
# Only ggml does arithmetic, so everything else is compiled without optimisation, which makes the build quicker.
set -eu
cmake -S "$1" -B "$1/build" -DCMAKE_BUILD_TYPE=None -DCMAKE_C_FLAGS="-O2 -DNDEBUG" -DCMAKE_CXX_FLAGS="-O1 -DNDEBUG" \
  -DLLAMA_USE_PREBUILT_UI=OFF -DLLAMA_OPENSSL=OFF -DLLAMA_BUILD_TESTS=OFF -DLLAMA_BUILD_EXAMPLES=OFF -DLLAMA_BUILD_APP=OFF \
  -DLLAMA_ALL_WARNINGS=OFF -DGGML_OPENMP=OFF -DGGML_CCACHE=OFF -DCMAKE_SUPPRESS_REGENERATION=ON
find "$1/build" -name flags.make -not -path '*/build/ggml/*' -exec sed -i 's/ -O1 / -O0 /' {} +
cmake --build "$1/build" --target llama-server --parallel "$(nproc)"
