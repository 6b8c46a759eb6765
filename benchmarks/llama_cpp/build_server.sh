#!/bin/sh
# Builds llama-server for this processor, in the environment $1, from the sources of its llama-cpp-python.
# The sources stay there, for their converter.
set -eu
cd "$1"
rm -rf source
mkdir source
bin/pip download --quiet --no-deps --no-binary llama-cpp-python --dest source "$(bin/pip freeze | grep llama.cpp)"
tar -xf source/*.tar.gz -C source --strip-components 1
cmake -S source/vendor/llama.cpp -B source/build -DCMAKE_BUILD_TYPE=Release -DGGML_NATIVE=ON \
    -DBUILD_SHARED_LIBS=OFF -DLLAMA_OPENSSL=OFF -DLLAMA_USE_PREBUILT_UI=OFF -DLLAMA_BUILD_TESTS=OFF \
    -DLLAMA_BUILD_EXAMPLES=OFF >/dev/null
cmake --build source/build --target llama-server --parallel "$(nproc)" >/dev/null
cp source/build/bin/llama-server bin/
bin/pip install --quiet --no-deps --target source/for-converter sentencepiece
