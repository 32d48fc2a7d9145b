#include <sys/wait.h>
#include <unistd.h>

#include <thread>

#include "jit/disk_cache.hpp"
#include "jit/fixture.hpp"

namespace sluice::test {
namespace {

namespace fs = std::filesystem;
using Cache = WithCompiler;
using testing::HasSubstr;

TEST_F(Cache, EveryInputIsInTheKey) {
  std::vector<Source> sources(6, storing("1"));
  sources[1].text += " ";
  sources[2].name = "other.cu";
  sources[3].options = {"-DA"};
  sources[4].headers = {{"a.h", ""}};
  sources[5].instantiations = {"store"};
  for (int round = 0; round < 2; ++round) {
    for (const Source& source : sources) (void)ptx(source);
    EXPECT_NE(compiler.compile(sources[0], "sm_80").image,
              compiler.compile(sources[0], "sm_90").image);
  }
  EXPECT_EQ(compiler.statistics().misses, 8);
  EXPECT_EQ(compiler.statistics().hits, 8);
}

TEST_F(Cache, AnEditedNamedHeaderIsAMiss) {
  Source source = storing("V", "#include \"v.h\"");
  for (const std::string value : {"1111", "2222"}) {
    source.headers["v.h"] = "#define V " + value;
    EXPECT_THAT(ptx(source), HasSubstr(value));
  }
}

TEST_F(Cache, AnEditedFileIsAMissHoweverItIsReached) {
  const std::string root = folder.path();
  folder.write("outer.h", "#pragma once\n#include \"deep/middle.h\"");
  folder.write("deep/middle.h", "#include \"../outer.h\"\n  #  include \"../v.h\"");
  const auto with = [](Source source, std::vector<std::string> options) {
    source.options = std::move(options);
    return source;
  };
  Source beside = storing("V", "#include \"v.h\"");
  beside.name = root + "/kernel.cu";
  Source through_named = with(storing("V", "#include \"named.h\""), {"-I" + root});
  through_named.headers = {{"named.h", "#include <v.h>"}};
  const std::vector sources{
      with(storing("V", "#include <outer.h>"), {"-I" + root}),
      with(storing("V", "#include <v.h>"), {"--include-path=" + root}),
      with(storing("V", "#include <v.h>"), {"-I", root}),
      with(storing("V"), {"--pre-include=" + root + "/v.h"}),
      with(storing("V", "#define NAME <v.h>\n#include NAME"), {"-I" + root}),
      storing("V", "#include \"" + root + "/v.h\""),
      beside,
      through_named,
  };
  for (const std::string value : {"1111", "2222", "1111"}) {
    folder.write("v.h", "#define V " + value);
    for (const Source& source : sources) EXPECT_THAT(ptx(source), HasSubstr(value)) << source.text;
  }
  // The file that a macro names cannot be known, so that source is never cached.
  EXPECT_EQ(compiler.statistics().hits, sources.size() - 1);
}

TEST_F(Cache, AFileNeverStandsInForANamedHeader) {
  Source source = storing("V", "#include \"v.h\"");
  source.name = folder.path() / "kernel.cu";
  source.headers = {{"v.h", "#define V 1111"}};
  source.options = {"-I" + folder.write("v.h", "#define V 2222").parent_path().string()};
  EXPECT_THAT(ptx(source), HasSubstr("1111"));
}

TEST_F(Cache, AFileThatAppearsIsAMiss) {
  Source source =
      storing("V", "#if __has_include(<new.h>)\n#define V 2222\n#else\n#define V 1111\n#endif");
  source.options = {"-I" + folder.path().string()};
  EXPECT_THAT(ptx(source), HasSubstr("1111"));
  folder.write("new.h", "");
  EXPECT_THAT(ptx(source), HasSubstr("2222"));
}

TEST_F(Cache, ADamagedEntryIsRebuilt) {
  const std::string good = ptx(storing("1"));
  const fs::path entry = entries().at(0);
  const std::string bytes = read_file(entry);
  std::string flipped = bytes;
  flipped[bytes.size() / 2] ^= 1;
  for (const std::string& damaged : {std::string(), bytes.substr(0, 50), flipped, bytes + "x"}) {
    std::ofstream(entry, std::ios::binary) << damaged;
    EXPECT_EQ(ptx(storing("1")), good);
    EXPECT_EQ(read_file(entry), bytes);
  }
  EXPECT_EQ(compiler.statistics().hits, 0);
}

TEST_F(Cache, AnEntryUnderAnotherKeysNameIsAMiss) {
  (void)ptx(storing("1111"));
  const fs::path first = entries().at(0);
  const std::string bytes = read_file(first);
  fs::remove(first);
  (void)ptx(storing("2222"));
  // What the folder would hold if the two keys had one hash.
  std::ofstream(entries().at(0), std::ios::binary) << bytes;
  EXPECT_THAT(ptx(storing("2222")), HasSubstr("2222"));
  EXPECT_EQ(compiler.statistics().hits, 0);
}

TEST_F(Cache, TheLeastRecentlyUsedGoesAtTheLimitAndOtherFilesStay) {
  (void)ptx(storing("1"));
  const int64_t limit = compiler.statistics().size_bytes * 5 / 2;
  const fs::path notes = folder.write("cache/notes.kernel", std::string(limit, 'x'));
  const fs::path draft = folder.write("cache/" + std::string(32, 'a') + ".1.draft", "");
  fs::last_write_time(draft, fs::file_time_type::clock::now() - std::chrono::hours(2));
  const Compiler small({.cache_directory = cache, .max_cache_bytes = limit});
  for (const char* value : {"2", "1", "3", "1"}) (void)small.compile(storing(value), "compute_80");
  EXPECT_EQ(small.statistics().hits, 2);
  EXPECT_LE(small.statistics().size_bytes, limit);
  (void)small.compile(storing("2"), "compute_80");
  EXPECT_EQ(small.statistics().misses, 3);
  EXPECT_TRUE(exists(notes));
  EXPECT_FALSE(exists(draft));
}

TEST_F(Cache, ThreadsShareOneCompiler) {
  std::vector<std::string> images(4);
  {
    std::vector<std::jthread> threads;
    threads.reserve(images.size());
    for (std::string& image : images) threads.emplace_back([&] { image = ptx(storing("1234")); });
  }
  EXPECT_THAT(images, testing::Each(HasSubstr("1234")));
  EXPECT_EQ(compiler.statistics().hits + compiler.statistics().misses, 4);
  EXPECT_EQ(entries().size(), 1);
}

/// Whether `check` holds in each of so many processes that run at once.
bool holds_in_children(int count, const std::function<bool()>& check) {
  std::vector<pid_t> children(count);
  for (pid_t& child : children) {
    child = fork();
    if (child == 0) _exit([&]() noexcept { return check(); }() ? 0 : 1);
  }
  return count == std::ranges::count_if(children, [](pid_t child) {
           int status = -1;
           return waitpid(child, &status, 0) == child && status == 0;
         });
}

TEST_F(Cache, EightProcessesOnAColdCacheAllGetAWholeBinary) {
  const std::string whole = Compiler({.cache_directory = cache, .max_cache_bytes = 0})
                                .compile(storing("1"), "sm_90a")
                                .image;
  ASSERT_FALSE(exists(cache));
  EXPECT_TRUE(holds_in_children(
      8, [&] { return compiler.compile(storing("1"), "sm_90a").image == whole; }));
  EXPECT_EQ(entries().size(), 1);
  EXPECT_EQ(compiler.compile(storing("1"), "sm_90a").image, whole);
  EXPECT_EQ(compiler.statistics().hits, 1);
}

TEST_F(Cache, AFolderThatCannotBeWrittenIsOnlyRead) {
  (void)ptx(storing("1"));
  fs::permissions(folder.path(), static_cast<fs::perms>(0755));
  fs::permissions(entries().at(0), static_cast<fs::perms>(0444));
  fs::permissions(cache, static_cast<fs::perms>(0555));
  EXPECT_TRUE(holds_in_children(1, [&] {
    constexpr uid_t kNobody = 65534;  // Root may write anywhere.
    if (geteuid() == 0 && setuid(kNobody) != 0) return false;
    return ptx(storing("1")) != ptx(storing("2")) && compiler.statistics().hits == 1;
  }));
  EXPECT_EQ(entries().size(), 1);
  fs::permissions(cache, fs::perms::owner_all);
}

}  // namespace
}  // namespace sluice::test
