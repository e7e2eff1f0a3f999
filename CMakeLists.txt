cmake_minimum_required(VERSION 3.25)
project(draftline LANGUAGES CXX)

set(DRAFTLINE_CUDA AUTO CACHE STRING "Build the CUDA back end: ON, OFF, or AUTO (if nvcc and a GPU are found)")
option(DRAFTLINE_PYTHON "Build the Python extension" ${SKBUILD})
option(DRAFTLINE_TESTS "Build the kernel tests and smoke executables" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

# A compiler that fuses a multiply and an add in one loop and not in its unrolled twin would make
# a row's bits depend on the row count, so every FMA is written out.
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers;-ffp-contract=off>")

add_library(draftline_core STATIC
  cpp/core/dtype.cpp
  cpp/gguf/gguf_file.cpp
  cpp/gguf/mapped_file.cpp
  cpp/gguf/metadata.cpp
  cpp/gguf/parser.cpp
)
target_include_directories(draftline_core PUBLIC cpp .)

add_subdirectory(cpp/cpu)

if(DRAFTLINE_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
