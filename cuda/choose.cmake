# Turns DRAFTLINE_CUDA (ON, OFF or AUTO) into DRAFTLINE_BUILD_CUDA, and says which and why.

set(DRAFTLINE_BUILD_CUDA OFF)
if(NOT DRAFTLINE_CUDA MATCHES "^(ON|OFF|AUTO)$")
  message(FATAL_ERROR "DRAFTLINE_CUDA must be ON, OFF or AUTO, not '${DRAFTLINE_CUDA}'")
elseif(DRAFTLINE_CUDA STREQUAL "OFF")
  message(NOTICE "draftline: building for the CPU only (DRAFTLINE_CUDA=OFF)")
  return()
endif()

find_program(CMAKE_CUDA_COMPILER nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH /usr/local/cuda
             PATH_SUFFIXES bin)
execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                OUTPUT_VARIABLE capabilities ERROR_QUIET)
string(REGEX MATCHALL "([89]|[1-9][0-9])\\.[0-9]" gpus "${capabilities}")
list(TRANSFORM gpus REPLACE "\\." "")
list(REMOVE_DUPLICATES gpus)

if(NOT CMAKE_CUDA_COMPILER AND DRAFTLINE_CUDA STREQUAL "ON")
  message(FATAL_ERROR "DRAFTLINE_CUDA is ON, but nvcc was not found; put it on PATH or set CUDA_HOME")
elseif(NOT CMAKE_CUDA_COMPILER)
  message(NOTICE "draftline: building for the CPU only (nvcc was not found)")
elseif(NOT gpus AND DRAFTLINE_CUDA STREQUAL "AUTO")
  message(NOTICE "draftline: building for the CPU only (no GPU of compute capability 8.0 or more)")
else()
  set(DRAFTLINE_BUILD_CUDA ON)
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND gpus)
    set(CMAKE_CUDA_ARCHITECTURES ${gpus})
  elseif(NOT DEFINED CMAKE_CUDA_ARCHITECTURES)
    # sm_80 code runs on every 8.x card, and later cards compile the PTX for 9.0.
    set(CMAKE_CUDA_ARCHITECTURES 80-real 90)
  endif()
  message(NOTICE "draftline: building for the CPU and for CUDA (${CMAKE_CUDA_ARCHITECTURES})")
endif()
