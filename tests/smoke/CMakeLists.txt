add_library(draftline_smoke STATIC gguf_writer.cpp reference.cpp smoke.cpp tiny_model.cpp)
target_link_libraries(draftline_smoke PUBLIC draftline)
# The models are tiny, so time goes to compiling and not to running.
target_compile_options(draftline_smoke PUBLIC -O1)

foreach(name target_forward draft_forward batched_drafts speculative_generation batched_generation)
  add_executable(smoke_${name} ${name}.cpp)
  target_link_libraries(smoke_${name} PRIVATE draftline_smoke)
  add_test(NAME smoke_${name}_cpu COMMAND smoke_${name} --device cpu)
  if(TARGET draftline_cuda)
    add_test(NAME smoke_${name}_cuda COMMAND smoke_${name} --device cuda)
  endif()
endforeach()

foreach(name draft_cut draft_length lookup_odds state_kinds)
  add_executable(smoke_${name} ${name}.cpp)
  target_link_libraries(smoke_${name} PRIVATE draftline_smoke)
  add_test(NAME smoke_${name} COMMAND smoke_${name})
endforeach()
