#   cmake -B build -Dtilewright_DIR="$(tilewright paths --cmake)"
#   cmake --build build
#   build/axpy build/ops.twb
cmake_minimum_required(VERSION 3.18)
project(axpy LANGUAGES CXX)

find_package(tilewright 0.1 REQUIRED)

set(KERNEL_TARGETS "cuda:80;cuda:90;hip:gfx942;cpu" CACHE STRING "What to compile the kernels for")
tilewright_add_bundle(ops SOURCE kernels.py TARGETS ${KERNEL_TARGETS})

add_executable(axpy main.cpp)
target_compile_features(axpy PRIVATE cxx_std_17)
target_link_libraries(axpy PRIVATE ops ${CMAKE_DL_LIBS})
