file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(draftline_op_tests ${sources})
set_target_properties(draftline_op_tests PROPERTIES UNITY_BUILD OFF)
# The references need little optimizing.
target_compile_options(draftline_op_tests PRIVATE $<$<CONFIG:Release>:-O1>)
target_link_libraries(draftline_op_tests PRIVATE draftline)
add_test(NAME ops_cpu COMMAND draftline_op_tests)

if(DRAFTLINE_BUILD_CUDA)
  add_test(NAME ops_cuda COMMAND draftline_op_tests --device cuda)
  add_test(NAME ops_cuda_sm80 COMMAND draftline_op_tests --device cuda --isa sm80)
endif()

add_executable(draftline_traits_test traits/dry_run.cpp ../smoke/gguf_writer.cpp)
target_include_directories(draftline_traits_test PRIVATE ../smoke)
target_link_libraries(draftline_traits_test PRIVATE draftline)
add_test(NAME traits COMMAND draftline_traits_test)
