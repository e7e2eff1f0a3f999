# Any compiler checks the sources, but only Clang has libFuzzer to link them with.
add_library(draftline_fuzz_objects OBJECT input.cpp load_and_run.cpp mutator.cpp)
set_target_properties(draftline_fuzz_objects PROPERTIES UNITY_BUILD OFF)
target_link_libraries(draftline_fuzz_objects PUBLIC draftline)

if(DRAFTLINE_SANITIZE STREQUAL "fuzzer")
  add_executable(draftline_fuzz)
  target_link_libraries(draftline_fuzz PRIVATE draftline_fuzz_objects)
  target_link_options(draftline_fuzz PRIVATE -fsanitize=fuzzer)
endif()
