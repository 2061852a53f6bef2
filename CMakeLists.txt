cmake_minimum_required(VERSION 3.18)
project(firstlight LANGUAGES NONE)

option(FIRSTLIGHT_STRICT "Treat warnings as errors, and a missing compiler too" OFF)
option(FIRSTLIGHT_SANITIZE "Build with AddressSanitizer and UBSan" OFF)
set(FIRSTLIGHT_UNCHECKED "" CACHE STRING "Instruction sets to build quickly, without the sanitizers")

# Without a compiler the package still installs: the doctor works, and `serve` says what is missing.
include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER AND NOT FIRSTLIGHT_STRICT)
  message(WARNING "No C++ compiler was found, so firstlight is installed without its CPU kernels.")
  return()
endif()
enable_language(CXX)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
find_package(Threads REQUIRED)

add_library(firstlight_kernels MODULE csrc/pool.cpp csrc/tape.cpp csrc/pack.cpp csrc/plain/kernels.cpp)
set_target_properties(firstlight_kernels PROPERTIES
  CXX_STANDARD 17 CXX_STANDARD_REQUIRED ON CXX_VISIBILITY_PRESET hidden SUFFIX ".so")
target_link_libraries(firstlight_kernels PRIVATE Threads::Threads)
# Contraction is off so that the compiler cannot round one tile shape differently from another.
target_compile_options(firstlight_kernels PRIVATE -Wall -Wextra -Wshadow -ffp-contract=off -fno-math-errno)

# Only these files get wider instructions, and csrc/tape.cpp checks the CPU before any of them runs.
function(add_instruction_set name)
  if(FIRSTLIGHT_SANITIZE AND name IN_LIST FIRSTLIGHT_UNCHECKED)
    list(APPEND ARGN -O0 -fno-sanitize=all)
  endif()
  target_sources(firstlight_kernels PRIVATE csrc/${name}/kernels.cpp)
  set_source_files_properties(csrc/${name}/kernels.cpp PROPERTIES COMPILE_OPTIONS "${ARGN}")
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(AVX2 -mavx2 -mfma -mf16c)
  set(AVX512 ${AVX2} -mavx512f -mavx512bw -mavx512vl -mavx512dq)
  add_instruction_set(avx2 ${AVX2})
  add_instruction_set(avx512 ${AVX512})
  add_instruction_set(avx512bf16 ${AVX512} -mavx512bf16 -mavx512vbmi)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_instruction_set(neon)
endif()

if(FIRSTLIGHT_STRICT)
  target_compile_options(firstlight_kernels PRIVATE -Werror)
endif()
if(FIRSTLIGHT_SANITIZE)
  target_compile_options(firstlight_kernels PRIVATE -O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all)
  target_link_options(firstlight_kernels PRIVATE -fsanitize=address,undefined)
endif()

install(TARGETS firstlight_kernels LIBRARY DESTINATION firstlight/backends/cpu)
