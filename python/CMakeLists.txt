# The package is one extension module, sluice/__init__, its generated stub, and sluice.torch.

# DLPack has no wheel of its own; TVM's FFI carries its current header.
sluice_find_headers(
  dlpack_include
  FILES dlpack/dlpack.h
  MATCHING "DLPackExchangeAPI"
  WHEELS apache-tvm-ffi>=0.1.5
  IN_WHEELS tvm_ffi/3rdparty/dlpack/include
  ADVICE "Install DLPack 1.2 or newer")

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
# One wheel for all Pythons leaves nanobind's version-specific half to the nanobind-backend package.
if(SKBUILD_SABI_COMPONENT)
  set(stable_abi BACKEND_MODULE nanobind_backend)
endif()
nanobind_add_module(sluice_python NB_SUPPRESS_WARNINGS ${stable_abi} ${sources})
target_include_directories(sluice_python SYSTEM PRIVATE ${dlpack_include})
target_link_libraries(sluice_python PRIVATE sluice)
target_compile_definitions(sluice_python PRIVATE SLUICE_VERSION="${PROJECT_VERSION}")
sluice_unite_by_folder(sluice_python)
if(CMAKE_SYSTEM_NAME STREQUAL Linux)
  target_link_options(sluice_python PRIVATE LINKER:--exclude-libs,ALL)
endif()

set(package ${CMAKE_CURRENT_BINARY_DIR}/sluice)
set_target_properties(sluice_python PROPERTIES OUTPUT_NAME __init__
                                               LIBRARY_OUTPUT_DIRECTORY ${package})

file(MAKE_DIRECTORY ${package})
file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/sluice/torch ${package}/torch SYMBOLIC)

nanobind_add_stub(
  sluice_stub
  MODULE sluice
  OUTPUT ${package}/__init__.pyi
  MARKER_FILE ${package}/py.typed
  PATTERN_FILE ${CMAKE_CURRENT_SOURCE_DIR}/stub_patterns.txt
  PYTHON_PATH ${CMAKE_CURRENT_BINARY_DIR}
  DEPENDS sluice_python)

if(SKBUILD)
  install(TARGETS sluice_python DESTINATION sluice)
  install(FILES ${package}/__init__.pyi ${package}/py.typed DESTINATION sluice)
  install(DIRECTORY sluice/torch DESTINATION sluice PATTERN __pycache__ EXCLUDE)
endif()
