find_package(Threads REQUIRED)

# No file gets instruction-set flags: those in isa/ switch targets themselves, as kernels/prelude.h
# explains, and are empty on other architectures.
file(GLOB sources CONFIGURE_DEPENDS *.cpp isa/*.cpp)
add_library(draftline_cpu STATIC ${sources})
target_link_libraries(draftline_cpu PUBLIC draftline_core PRIVATE Threads::Threads)

# On ARM, GCC's first scheduling pass hoists a whole tile's loads and then has to spill them.
set_source_files_properties(isa/neon.cpp PROPERTIES
  COMPILE_OPTIONS $<$<CXX_COMPILER_ID:GNU>:-fno-schedule-insns>)
