# Writes OUTPUT, a C++ file that holds the text of every .cuh file under ROOT.
file(GLOB_RECURSE headers RELATIVE ${ROOT} ${ROOT}/*.cuh)
set(entries "")
foreach(header IN LISTS headers)
  file(READ ${ROOT}/${header} text)
  string(APPEND entries "      {\"${header}\", R\"embedded(${text})embedded\"},\n")
endforeach()
file(WRITE ${OUTPUT} "#include <map>
#include <string>

namespace sluice {
const std::map<std::string, std::string>& embedded_headers() {
  static const auto* const headers = new std::map<std::string, std::string>{
${entries}  };
  return *headers;
}
}  // namespace sluice
")
