cmake_minimum_required(VERSION 3.25)
project(draftline LANGUAGES CXX)

set(DRAFTLINE_CUDA AUTO CACHE STRING "Build the CUDA back end: ON, OFF, or AUTO (if nvcc and a GPU are found)")
option(DRAFTLINE_PYTHON "Build the Python extension" OFF)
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

add_library(draftline STATIC
  cpp/engine/batch_draft_length.cpp
  cpp/engine/cycle_costs.cpp
  cpp/engine/device.cpp
  cpp/engine/draft_cut.cpp
  cpp/engine/draft_length.cpp
  cpp/engine/engine.cpp
  cpp/engine/generation.cpp
  cpp/engine/ngram.cpp
  cpp/engine/scheduler.cpp
  cpp/engine/session.cpp
  cpp/engine/session_pool.cpp
  cpp/engine/stepper.cpp
  cpp/state/kv_cache.cpp
  cpp/state/sequence.cpp
  models/decoder.cpp
  models/dflash.cpp
  models/dflash2.cpp
  models/domino.cpp
  models/draft_file.cpp
  models/dspark.cpp
  models/llama.cpp
  models/loader.cpp
  models/registry.cpp
  models/rope.cpp
)
target_link_libraries(draftline PUBLIC draftline_core draftline_cpu)

include(cuda/choose.cmake)
if(DRAFTLINE_BUILD_CUDA)
  enable_language(CUDA)
  add_subdirectory(cuda)
  target_link_libraries(draftline PUBLIC draftline_cuda)
endif()

if(DRAFTLINE_PYTHON)
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(pybind11 CONFIG REQUIRED)
  pybind11_add_module(_core NO_EXTRAS OPT_SIZE
    cpp/bindings/engine.cpp cpp/bindings/files.cpp cpp/bindings/module.cpp)
  target_link_libraries(_core PRIVATE draftline)
  install(TARGETS _core DESTINATION draftline)
endif()

if(DRAFTLINE_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
  add_subdirectory(tests/smoke)
endif()
