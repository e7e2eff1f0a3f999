cmake_minimum_required(VERSION 3.25.2)  # the first to know C++20 for CUDA

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cu *.cpp)
target_sources(draftline PRIVATE ${sources})
set_target_properties(draftline PROPERTIES
  CUDA_ARCHITECTURES "${CMAKE_CUDA_ARCHITECTURES}"
  CUDA_STANDARD 20 CUDA_RUNTIME_LIBRARY Static CUDA_VISIBILITY_PRESET hidden)
target_include_directories(draftline SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
# Kernels write their fused multiply-adds out. If nvcc added its own, two kernels that must give the
# same bits could round differently.
target_compile_options(draftline PRIVATE
  "$<$<COMPILE_LANGUAGE:CUDA>:--fmad=false;-Xfatbin=-compress-all>")
target_compile_definitions(draftline PUBLIC $<BUILD_INTERFACE:DRAFTLINE_WITH_CUDA>)
