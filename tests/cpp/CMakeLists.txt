file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(draftline_op_tests ${sources})
# The references need little optimizing.
target_compile_options(draftline_op_tests PRIVATE -O1)
target_link_libraries(draftline_op_tests PRIVATE draftline_cpu)
add_test(NAME ops_cpu COMMAND draftline_op_tests)

if(TARGET draftline_cuda)
  target_link_libraries(draftline_op_tests PRIVATE draftline_cuda)
  add_test(NAME ops_cuda COMMAND draftline_op_tests --device cuda)
  add_test(NAME ops_cuda_sm80 COMMAND draftline_op_tests --device cuda --isa sm80)
endif()
