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

file(GLOB sources CONFIGURE_DEPENDS cpp/core/*.cpp cpp/gguf/*.cpp)
add_library(draftline_core STATIC ${sources})
target_include_directories(draftline_core PUBLIC cpp .)

add_subdirectory(cpp/cpu)

file(GLOB sources CONFIGURE_DEPENDS cpp/engine/*.cpp cpp/state/*.cpp models/*.cpp)
add_library(draftline STATIC ${sources})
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
  file(GLOB sources CONFIGURE_DEPENDS cpp/bindings/*.cpp)
  pybind11_add_module(_core NO_EXTRAS OPT_SIZE ${sources})
  target_link_libraries(_core PRIVATE draftline)
  install(TARGETS _core DESTINATION draftline)
endif()

if(DRAFTLINE_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
  add_subdirectory(tests/smoke)
endif()
