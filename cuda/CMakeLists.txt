cmake_minimum_required(VERSION 3.25.2)  # the first to know C++20 for CUDA

file(GLOB sources CONFIGURE_DEPENDS *.cpp *.cu)
add_library(draftline_cuda STATIC ${sources})
set_target_properties(draftline_cuda PROPERTIES
  CUDA_STANDARD 20 CUDA_RUNTIME_LIBRARY Static CUDA_VISIBILITY_PRESET hidden)
target_include_directories(draftline_cuda SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_compile_options(draftline_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:--fmad=false>")
target_compile_definitions(draftline_cuda PUBLIC DRAFTLINE_WITH_CUDA)
target_link_libraries(draftline_cuda PUBLIC draftline_core)
