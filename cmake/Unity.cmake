# Most of a file's compile time goes to standard headers, so each folder is compiled as one file.
# Turn it off for quick rebuilds, and for an editor that reads compile_commands.json.
if(PROJECT_IS_TOP_LEVEL)
  option(CMAKE_UNITY_BUILD "Compile each folder as one file" ON)
endif()

# Groups by up to two levels of folders, such as src/ops. Unlike batches, groups stay the same when
# a file is added, and so do the names that may collide.
function(sluice_unite_by_folder target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD_MODE GROUP)
  get_target_property(sources ${target} SOURCES)
  foreach(source IN LISTS sources)
    cmake_path(ABSOLUTE_PATH source)
    cmake_path(RELATIVE_PATH source BASE_DIRECTORY ${PROJECT_SOURCE_DIR} OUTPUT_VARIABLE relative)
    if(relative MATCHES "^((src|tests|examples)/[a-z]+|bench|cli|python)/")
      string(MAKE_C_IDENTIFIER ${CMAKE_MATCH_1} group)
      set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${group})
    endif()
  endforeach()
endfunction()
