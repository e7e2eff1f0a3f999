add_library(draftline_smoke STATIC gguf_writer.cpp reference.cpp smoke.cpp tiny_model.cpp)
target_link_libraries(draftline_smoke PUBLIC draftline)
target_include_directories(draftline_smoke PUBLIC .)
# The models are tiny, so time goes to compiling and not to running.
target_compile_options(draftline_smoke PUBLIC $<$<CONFIG:Release>:-O1>)

# These check a device, and wheels carry them for `draftline smoke`.
foreach(name target_forward draft_forward batched_drafts speculative_generation batched_generation)
  add_executable(smoke_${name} ${name}.cpp)
  target_link_libraries(smoke_${name} PRIVATE draftline_smoke)
  add_test(NAME smoke_${name}_cpu COMMAND smoke_${name} --device cpu)
  if(DRAFTLINE_BUILD_CUDA)
    add_test(NAME smoke_${name}_cuda COMMAND smoke_${name} --device cuda)
  endif()
  if(SKBUILD)
    set_target_properties(smoke_${name} PROPERTIES INSTALL_RPATH ${DRAFTLINE_ORIGIN}/..)
    install(TARGETS smoke_${name} DESTINATION draftline/bin)
  endif()
endforeach()
