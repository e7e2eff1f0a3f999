cmake_minimum_required(VERSION 3.25)
file(STRINGS pyproject.toml version REGEX "^version = ")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version}")
project(draftline VERSION ${version} LANGUAGES CXX)

set(DRAFTLINE_CUDA AUTO CACHE STRING
    "The CUDA back end: ON, OFF, AUTO (if nvcc and a GPU are found) or ALL (for every GPU)")
set(DRAFTLINE_SANITIZE "" CACHE STRING "Sanitizers, such as address,undefined or thread; or fuzzer")
option(DRAFTLINE_PYTHON "Build the Python extension" OFF)
option(DRAFTLINE_TESTS "Build the kernel tests and smoke executables" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

# A compiler that fuses a multiply and an add in one loop and not in its unrolled twin would make
# a row's bits depend on the row count, so every FMA is written out.
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers;-ffp-contract=off>")
# Our programs must load the library beside them, even if LD_LIBRARY_PATH leads to another version.
if(APPLE)
  set(DRAFTLINE_ORIGIN @loader_path)
else()
  set(DRAFTLINE_ORIGIN $ORIGIN)
  add_link_options(LINKER:--disable-new-dtags)
endif()

if(DRAFTLINE_SANITIZE)
  string(REGEX REPLACE "^fuzzer$" address,undefined,fuzzer-no-link sanitizers ${DRAFTLINE_SANITIZE})
  set(flags -fsanitize=${sanitizers} -fno-sanitize-recover=all -fno-omit-frame-pointer -g1)
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${flags}>")
  add_link_options(-fsanitize=${sanitizers})
endif()

# One shared library serves the extension, the tests and C++ users. Its own calls bind and inline as
# a static one's would, and the CUDA runtime inside it is hidden from any other in the process.
add_library(draftline SHARED)
add_library(draftline::draftline ALIAS draftline)
set_target_properties(draftline PROPERTIES UNITY_BUILD_MODE GROUP)
target_compile_features(draftline PUBLIC cxx_std_20)
if(NOT APPLE)  # whose linker binds so by default
  target_compile_options(draftline PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-fno-semantic-interposition>)
  target_link_options(draftline PRIVATE LINKER:-Bsymbolic-functions,--exclude-libs,ALL)
endif()
target_include_directories(draftline PUBLIC
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/cpp> $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}>)

# With CMAKE_UNITY_BUILD, which wheels use, a folder's files are compiled as one, so the names in
# their unnamed namespaces must differ.
function(draftline_folder folder)
  file(GLOB sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/${folder}/*.cpp)
  string(MAKE_C_IDENTIFIER ${folder} group)
  target_sources(draftline PRIVATE ${sources})
  set_source_files_properties(${sources} TARGET_DIRECTORY draftline PROPERTIES UNITY_GROUP ${group})
endfunction()
if(CMAKE_UNITY_BUILD AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  # GCC takes an included source file for a header.
  target_compile_options(draftline PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-Wno-subobject-linkage>)
endif()

add_subdirectory(cpp/cpu)
foreach(folder cpp/core cpp/quant cpp/gguf cpp/platform cpp/cache cpp/model cpp/runner cpp/speculate
               cpp/engine cpp/facade models models/layers models/targets models/drafters models/dialects)
  draftline_folder(${folder})
endforeach()

include(cuda/choose.cmake)
if(DRAFTLINE_BUILD_CUDA)
  enable_language(CUDA)
  add_subdirectory(cuda)
endif()

if(DRAFTLINE_PYTHON)
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(pybind11 CONFIG REQUIRED)
  pybind11_add_module(_core NO_EXTRAS OPT_SIZE
    cpp/bindings/cache.cpp cpp/bindings/drafters.cpp
    cpp/bindings/engine.cpp cpp/bindings/files.cpp cpp/bindings/module.cpp)
  set_target_properties(_core PROPERTIES INSTALL_RPATH ${DRAFTLINE_ORIGIN})
  if(APPLE)  # where a hidden copy of an exception's type does not catch the library's
    set_target_properties(_core PROPERTIES CXX_VISIBILITY_PRESET default)
  endif()
  target_link_libraries(_core PRIVATE draftline)
endif()

if(DRAFTLINE_TESTS)
  enable_testing()
  add_subdirectory(tests/engine)
  add_subdirectory(tests/ops)
  add_subdirectory(tests/fuzz)
elseif(SKBUILD)
  add_subdirectory(tests/ops EXCLUDE_FROM_ALL)  # so that a wheel's own library can be tested
endif()
if(DRAFTLINE_TESTS OR SKBUILD)
  add_subdirectory(tests/smoke)
endif()

if(SKBUILD)
  install(TARGETS draftline _core DESTINATION draftline)
else()
  include(cpp/install.cmake)
endif()
