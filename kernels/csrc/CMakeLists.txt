cmake_minimum_required(VERSION 3.20)
project(tailrace_cpu LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

nanobind_add_module(_tailrace_cpu NOMINSIZE module.cpp pool.cpp)
target_link_libraries(_tailrace_cpu PRIVATE Threads::Threads)

function(add_instruction_set name)
  add_library(${name} OBJECT kernels.cpp)
  target_compile_definitions(${name} PRIVATE TAILRACE_ISA=${name})
  # Without -ffp-contract=off, the compiler fuses a multiply and an add in some tile shapes and not
  # in others, and a token's bits would then depend on its batch.
  target_compile_options(${name} PRIVATE -O3 -ffp-contract=off -fno-math-errno -Wall ${ARGN})
  target_link_libraries(_tailrace_cpu PRIVATE ${name})
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_instruction_set(neon)
else()
  add_instruction_set(portable)
endif()
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_instruction_set(avx2 -mavx2 -mfma -mf16c)
  add_instruction_set(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c)
endif()

install(TARGETS _tailrace_cpu LIBRARY DESTINATION .)
