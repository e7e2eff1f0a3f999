add_executable(draftline_op_tests
  attention_test.cpp
  candidates_test.cpp
  checks.cpp
  convolution_test.cpp
  cpu_test.cpp
  data.cpp
  links_test.cpp
  main.cpp
  matmul_test.cpp
  qkv_test.cpp
  rows_test.cpp
  sampling_test.cpp
  steps.cpp
)
# The references need little optimizing.
target_compile_options(draftline_op_tests PRIVATE -O1)
target_link_libraries(draftline_op_tests PRIVATE draftline_cpu)
add_test(NAME ops_cpu COMMAND draftline_op_tests)

if(TARGET draftline_cuda)
  target_link_libraries(draftline_op_tests PRIVATE draftline_cuda)
  add_test(NAME ops_cuda COMMAND draftline_op_tests --device cuda)
  add_test(NAME ops_cuda_sm80 COMMAND draftline_op_tests --device cuda --isa sm80)
endif()
