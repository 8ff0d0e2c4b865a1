cmake_minimum_required(VERSION 3.24)
project(lagkernels LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# Link-time optimization could inline AVX instructions into code that every processor runs.
set(CMAKE_INTERPROCEDURAL_OPTIMIZATION OFF)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

include_directories(csrc)
add_compile_options(-Wall -Wextra -fopenmp-simd)
find_library(GNU_OPENMP NAMES gomp libgomp.so.1 HINTS ${CMAKE_CXX_IMPLICIT_LINK_DIRECTORIES})
if(GNU_OPENMP)
  link_libraries(${GNU_OPENMP})
  add_compile_definitions(LK_OPENMP)
else()
  message(WARNING "GNU OpenMP was not found: the CPU kernels will use one thread")
endif()

set(binding_sources
  csrc/module.cpp
  csrc/common/signature.cpp
  csrc/adaptation/bindings.cpp
  csrc/conv/bindings.cpp
  csrc/cuda/launch.cpp
  csrc/encoder/bindings.cpp
  csrc/lag/bindings.cpp
  csrc/linear/bindings.cpp
  csrc/mix/bindings.cpp
  csrc/revin/bindings.cpp
  csrc/ridge/bindings.cpp)
pybind11_add_module(_native
  ${binding_sources}
  csrc/conv/plan.cpp csrc/cpu/instruction_sets.cpp csrc/fft/plan.cpp csrc/lag/plan.cpp)
# Most of the time for a binding goes to pybind11's templates, so they are one translation unit.
set_target_properties(_native PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
set_source_files_properties(${binding_sources} PROPERTIES UNITY_GROUP bindings)

# Each is compiled once for each instruction set.
set(cpu_kernel_sources
  csrc/adaptation/cpu.cpp
  csrc/conv/cpu/dispatch.cpp
  csrc/cpu/gemm.cpp
  csrc/cpu/kernel_table.cpp
  csrc/encoder/cpu.cpp
  csrc/lag/cpu/dense/route.cpp
  csrc/lag/cpu/dispatch.cpp
  csrc/lag/cpu/fft/pair_lanes.cpp
  csrc/lag/cpu/fft/route.cpp
  csrc/lag/cpu/thin/direct.cpp
  csrc/lag/cpu/thin/route.cpp
  csrc/linear/cpu.cpp
  csrc/mix/cpu.cpp
  csrc/revin/cpu.cpp
  csrc/ridge/cpu.cpp)

set(ONLY_INSTRUCTION_SET "" CACHE STRING "Build only this one, as make test-sanitized does")

function(add_cpu_kernels name vector_bytes)
  if(ONLY_INSTRUCTION_SET AND NOT ONLY_INSTRUCTION_SET STREQUAL name)
    return()
  endif()
  add_library(${name} OBJECT ${cpu_kernel_sources})
  target_compile_definitions(${name} PRIVATE
    LK_ISA=${name} LK_NAME="${name}" LK_KERNELS=${name}_kernels LK_VECTOR_BYTES=${vector_bytes})
  target_compile_options(${name} PRIVATE -ffp-contract=fast -fno-math-errno ${ARGN})
  target_precompile_headers(${name} PRIVATE
    csrc/cpu/elements.h <atomic> <chrono> <memory> <numeric> <optional> <string> <vector>)
  target_link_libraries(_native PRIVATE ${name})
endfunction()

# Link the narrowest instruction set first. The linker keeps the first definition of an inline
# function outside the LK_ISA namespaces, and every caller's processor must support that one.
add_cpu_kernels(portable 16)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c)
  add_cpu_kernels(avx2 32 ${avx2})
  add_cpu_kernels(avx512 64 ${avx2} -mavx512f -mavx512dq -mavx512bw -mavx512vl)
endif()

# NVRTC compiles the CUDA kernels on first use, so their source is embedded in the module.
file(GLOB_RECURSE cuda_headers RELATIVE ${CMAKE_SOURCE_DIR}/csrc CONFIGURE_DEPENDS
  csrc/cuda/*.h csrc/fft/*.h csrc/lag/cuda/*.h csrc/ridge/*.h)
set(header_entries "")
foreach(name common/types.h common/thread_group.h lag/scaling.h ${cuda_headers})
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS csrc/${name})
  file(READ csrc/${name} text)
  string(APPEND header_entries "{\"${name}\", R\"header(${text})header\"},\n")
endforeach()
file(CONFIGURE OUTPUT cuda_headers.cpp @ONLY CONTENT "#include <map>
#include <string>
namespace lk {
std::map<std::string, std::string> get_cuda_headers() { return {@header_entries@}; }
}
")
target_sources(_native PRIVATE ${CMAKE_BINARY_DIR}/cuda_headers.cpp)
