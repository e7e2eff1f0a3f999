add_executable(draftline_op_tests
  attention_test.cpp candidates_test.cpp checks.cpp convolution_test.cpp cpu_test.cpp data.cpp
  experts_test.cpp hyper_test.cpp latent_test.cpp links_test.cpp main.cpp matmul_test.cpp
  qkv_test.cpp recurrent_test.cpp rows_test.cpp sampling_test.cpp steps.cpp tracks.cpp)
set_target_properties(draftline_op_tests PROPERTIES UNITY_BUILD OFF)
# The references need little optimizing.
target_compile_options(draftline_op_tests PRIVATE $<$<CONFIG:Release>:-O1>)
target_link_libraries(draftline_op_tests PRIVATE draftline)
add_test(NAME ops_cpu COMMAND draftline_op_tests)

if(DRAFTLINE_BUILD_CUDA)
  add_test(NAME ops_cuda COMMAND draftline_op_tests --device cuda)
  add_test(NAME ops_cuda_sm80 COMMAND draftline_op_tests --device cuda --isa sm80)
endif()
