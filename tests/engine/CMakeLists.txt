find_package(Threads REQUIRED)
foreach(name constraints draft_policy expert_slots graph_keys incremental limits logprobs lookup
             out_of_memory placement state_kinds threads)
  add_executable(engine_${name} ${name}.cpp)
  target_link_libraries(engine_${name} PRIVATE draftline_smoke Threads::Threads)
  add_test(NAME engine_${name} COMMAND engine_${name})
endforeach()
