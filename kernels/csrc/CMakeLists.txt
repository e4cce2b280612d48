cmake_minimum_required(VERSION 3.20)
project(tailrace_cpu LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

nanobind_add_module(_tailrace_cpu NOMINSIZE module.cpp instruction_sets.cpp pool.cpp)
target_link_libraries(_tailrace_cpu PRIVATE Threads::Threads)

function(add_kernels name sources)
  add_library(${name} OBJECT ${sources})
  target_compile_definitions(${name} PRIVATE TAILRACE_ISA=${name})
  # Without -ffp-contract=off, the compiler fuses a multiply and an add in some tile shapes and not
  # in others, and a token's bits would then depend on its batch.
  target_compile_options(${name} PRIVATE -O3 -ffp-contract=off -fno-math-errno -Wall ${ARGN})
  target_link_libraries(_tailrace_cpu PRIVATE ${name})
endfunction()

# An instruction set that only adds dot products needs only the quantized kernels.
set(QUANTIZED quantized/kernels.cpp)
set(ALL kernels.cpp ${QUANTIZED})

# Older compilers lack `flag`.
include(CheckCXXCompilerFlag)
function(add_kernels_if_possible name flag)
  check_cxx_compiler_flag(${flag} CAN_BUILD_${name})
  if(CAN_BUILD_${name})
    add_kernels(${name} ${QUANTIZED} ${flag} ${ARGN})
    target_compile_definitions(_tailrace_cpu PRIVATE TAILRACE_HAS_${name})
  endif()
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_kernels(neon "${ALL}")
  add_kernels(neon_dot ${QUANTIZED} -march=armv8.2-a+dotprod)
  add_kernels_if_possible(neon_bf16 -march=armv8.2-a+dotprod+bf16)
else()
  add_kernels(portable "${ALL}")
endif()
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(AVX2 -mavx2 -mfma -mf16c)
  set(AVX512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c)
  add_kernels(avx2 "${ALL}" ${AVX2})
  add_kernels(avx512 "${ALL}" ${AVX512})
  add_kernels(avx512_vnni ${QUANTIZED} ${AVX512} -mavx512vnni)
  add_kernels_if_possible(avx2_vnni -mavxvnni ${AVX2})
  add_kernels_if_possible(avx512_bf16 -mavx512bf16 ${AVX512} -mavx512vnni)
endif()

install(TARGETS _tailrace_cpu LIBRARY DESTINATION .)
