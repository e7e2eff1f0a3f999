find_package(Threads REQUIRED)
target_link_libraries(draftline PRIVATE Threads::Threads)

# No file gets instruction-set flags: these switch targets themselves, as kernels/prelude.h explains,
# and are empty on other architectures. So each must stay a translation unit of its own.
set(kernels isa/avx2.cpp isa/avx512.cpp isa/neon.cpp isa/portable.cpp)
target_sources(draftline PRIVATE ${kernels})
if(DRAFTLINE_SANITIZE STREQUAL "fuzzer")
  # Counting the kernels' branches would only slow the fuzzer.
  set_property(SOURCE ${kernels} TARGET_DIRECTORY draftline
    PROPERTY COMPILE_OPTIONS -fno-sanitize=fuzzer-no-link)
endif()

# On ARM, GCC's first scheduling pass hoists a whole tile's loads and then has to spill them.
set_property(SOURCE isa/neon.cpp TARGET_DIRECTORY draftline APPEND
  PROPERTY COMPILE_OPTIONS $<$<CXX_COMPILER_ID:GNU>:-fno-schedule-insns>)

draftline_folder(cpp/cpu)
