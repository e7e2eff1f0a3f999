# Turns DRAFTLINE_CUDA into DRAFTLINE_BUILD_CUDA and CMAKE_CUDA_ARCHITECTURES, and says which and why.

set(DRAFTLINE_BUILD_CUDA OFF)
if(NOT DRAFTLINE_CUDA MATCHES "^(ON|OFF|AUTO|ALL)$")
  message(FATAL_ERROR "DRAFTLINE_CUDA must be ON, OFF, AUTO or ALL, not '${DRAFTLINE_CUDA}'")
elseif(DRAFTLINE_CUDA STREQUAL "OFF")
  message(NOTICE "draftline: building for the CPU only (DRAFTLINE_CUDA=OFF)")
  return()
endif()

find_program(CMAKE_CUDA_COMPILER nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH /usr/local/cuda
             PATH_SUFFIXES bin)
execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --version OUTPUT_VARIABLE banner ERROR_QUIET)
string(REGEX MATCH "release ([0-9.]+)" banner "${banner}")
set(toolkit "${CMAKE_MATCH_1}")

execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                OUTPUT_VARIABLE capabilities ERROR_QUIET)
string(REGEX MATCHALL "([89]|[1-9][0-9])\\.[0-9]" gpus "${capabilities}")
list(TRANSFORM gpus REPLACE "\\." "")

set(obstacle "")
if(NOT banner)
  set(obstacle "nvcc was not found; put it on PATH or set CUDA_HOME")
elseif(toolkit VERSION_LESS 12.1)
  set(obstacle "nvcc is of CUDA ${toolkit}, and 12.1 is needed")
elseif(NOT gpus AND DRAFTLINE_CUDA STREQUAL "AUTO")
  set(obstacle "no GPU of compute capability 8.0 or more")
endif()
if(obstacle AND DRAFTLINE_CUDA STREQUAL "AUTO")
  message(NOTICE "draftline: building for the CPU only (${obstacle})")
  return()
elseif(obstacle)
  message(FATAL_ERROR "DRAFTLINE_CUDA is ${DRAFTLINE_CUDA}, but ${obstacle}")
endif()

if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES)
  set(everywhere OFF)
  if(NOT gpus OR DRAFTLINE_CUDA STREQUAL "ALL")
    # Code for x.0 runs on every x.y. Only ARM systems have 11.0.
    set(everywhere ON)
    set(gpus 80 90 100 120)
    if(CMAKE_SYSTEM_PROCESSOR STREQUAL "aarch64")
      list(APPEND gpus 110)
    endif()
  endif()
  # The kernels use nothing newer than 9.0, so the driver can compile its PTX for any later card.
  execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --list-gpu-code OUTPUT_VARIABLE known)
  foreach(gpu IN LISTS gpus)
    if(gpu EQUAL 90)
      list(APPEND CMAKE_CUDA_ARCHITECTURES 90a-real)  # which has warpgroups
    elseif(known MATCHES "sm_${gpu}\n")
      list(APPEND CMAKE_CUDA_ARCHITECTURES ${gpu}-real)
    endif()
    if(everywhere OR NOT known MATCHES "sm_${gpu}\n")
      list(APPEND CMAKE_CUDA_ARCHITECTURES 90-virtual)
    endif()
  endforeach()
  list(REMOVE_DUPLICATES CMAKE_CUDA_ARCHITECTURES)
endif()

set(DRAFTLINE_BUILD_CUDA ON)
message(NOTICE "draftline: building for the CPU and for CUDA ${toolkit} (${CMAKE_CUDA_ARCHITECTURES})")
