#include <sys/stat.h>

#include "formats/fixture.hpp"

namespace nybble::test {
namespace {

namespace fs = std::filesystem;

const std::string lfs_pointer = "version https://git-lfs.github.com/spec/v1\noid sha256:0123\nsize 4096\n";

class Safetensors : public FilesTest {
 protected:
  fs::path with_header(const std::string& header) {
    return folder.write("bad.safetensors", bytes_of<uint64_t>(header.size()) + header + std::string(8, '\0'));
  }
};

// Layer "a" is in the first shard, and layer "b" is too but for its g_idx.
class Shards : public FilesTest {
 protected:
  Shards() {
    const TestTensors b = gptq_tensors("b", layer);
    const TestTensors first = gptq_tensors("a", layer) + TestTensors{b[0], b[1], b[2]};
    folder.write("model/one.safetensors", safetensors_file(first));
    folder.write("model/two.safetensors", safetensors_file({b[3]}));
    for (const TestTensor& tensor : first) listed_in_first += '"' + tensor.name + R"(": "one.safetensors", )";
    write_index("two.safetensors");
  }

  void write_index(const std::string& second) {
    folder.write("model/model.safetensors.index.json",
                 R"({"weight_map": {)" + listed_in_first + R"("b.g_idx": ")" + second + R"("}})");
  }

  void expect_only_b_lost(nybble_status status, Words words) {
    const Checkpoint checkpoint(path);
    EXPECT_TRUE(holds(checkpoint, "a", layer));
    EXPECT_TRUE(refuses_layer(checkpoint, "b", status, words));
  }

  const TestLayer layer = random_layer({.act_order = true});
  const fs::path path = folder.path() / "model";
  std::string listed_in_first;
};

TEST_F(Shards, LayerMaySpanThem) {
  EXPECT_TRUE(holds(Checkpoint(path), "b", layer));
  EXPECT_TRUE(holds(Checkpoint(path / "one.safetensors"), "b", layer));
  fs::remove(path / "model.safetensors.index.json");
  folder.write("model/._one.safetensors", "left by macOS");
  EXPECT_TRUE(holds(Checkpoint(path), "b", layer));
}

TEST_F(Shards, OneThatCannotBeReadCostsOnlyItsLayers) {
  const std::string whole = read_file(path / "two.safetensors");
  folder.write("model/two.safetensors", whole.substr(0, whole.size() - 1));
  expect_only_b_lost(NYBBLE_BAD_FILE, {"two.safetensors is truncated", "b.g_idx"});
  folder.write("model/two.safetensors", lfs_pointer);
  expect_only_b_lost(NYBBLE_BAD_FILE, {"two.safetensors is a Git LFS pointer"});
  folder.write("model/two.safetensors", safetensors_file({}));
  expect_only_b_lost(NYBBLE_BAD_FILE, {"b.g_idx", "lacks it"});
  fs::remove(path / "two.safetensors");
  expect_only_b_lost(NYBBLE_NOT_FOUND, {"two.safetensors"});

  folder.write("model/one.safetensors", lfs_pointer);
  EXPECT_TRUE(refuses_file(path, NYBBLE_BAD_FILE, {"git lfs pull"}));
}

TEST_F(Shards, IndexCannotLeaveItsFolder) {
  fs::copy(path / "two.safetensors", folder.path());
  for (const std::string& name :
       std::vector<std::string>{"../two.safetensors", "x/../../two.safetensors", "", "two.safetensors\\u0000",
                                folder.path() / "two.safetensors"}) {
    write_index(name);
    EXPECT_TRUE(refuses_file(path, NYBBLE_BAD_FILE, {"b.g_idx", "within its own folder"})) << name;
  }
}

TEST_F(Shards, HuggingFaceCacheOfLinksWorks) {
  const fs::path snapshot = folder.path() / "snapshots" / "main";
  fs::create_directories(snapshot);
  int blob = 0;
  for (const char* name : {"one.safetensors", "two.safetensors", "model.safetensors.index.json"}) {
    folder.write("blobs/" + std::to_string(++blob), read_file(path / name));
    fs::create_symlink("../../blobs/" + std::to_string(blob), snapshot / name);
  }
  EXPECT_TRUE(holds(Checkpoint(snapshot), "b", layer));
  EXPECT_TRUE(holds(Checkpoint(snapshot / "one.safetensors"), "b", layer));
}

TEST_F(Shards, WholeFileOutranksAStaleIndex) {
  folder.write("model/model.safetensors", safetensors_file(gptq_tensors("c", layer)));
  EXPECT_EQ(Checkpoint(path).entries().size(), 1U);
  EXPECT_TRUE(holds(Checkpoint(path), "c", layer));
}

TEST_F(Safetensors, FolderMustHoldOneModel) {
  const TestLayer layer = random_layer();
  EXPECT_TRUE(refuses_file(folder.path(), NYBBLE_NOT_FOUND, {"no .safetensors or .gguf"}));
  folder.write("x.gguf", gguf_file({q4_0_tensor("a.weight", layer)}));
  EXPECT_TRUE(holds(Checkpoint(folder.path()), "a", layer));
  folder.write("y.gguf", gguf_file({}));
  EXPECT_TRUE(refuses_file(folder.path(), NYBBLE_BAD_FILE, {"x.gguf, y.gguf"}));
  for (const char* name : {"x.safetensors", "y.safetensors"})
    folder.write(name, safetensors_file(awq_tensors("a", layer)));
  EXPECT_TRUE(refuses_file(folder.path(), NYBBLE_BAD_FILE, {"x.safetensors", "y.safetensors", "open one"}));
}

TEST_F(Safetensors, SaysWhatAFileIsInstead) {
  EXPECT_TRUE(refuses_file(folder.path() / "absent", NYBBLE_NOT_FOUND, {"absent"}));
  EXPECT_TRUE(refuses_file(folder.write("a.safetensors", ""), NYBBLE_BAD_FILE, {"empty"}));
  EXPECT_TRUE(refuses_file(folder.write("a.gguf", lfs_pointer), NYBBLE_BAD_FILE, {"Git LFS pointer"}));
  EXPECT_TRUE(refuses_file(folder.write("a.bin", "PK\3\4 and so on"), NYBBLE_UNSUPPORTED, {"PyTorch", "safetensors"}));
  EXPECT_TRUE(refuses_file(folder.write("a.txt", "some other text"), NYBBLE_BAD_FILE, {"a.txt", "unknown kind"}));
  ASSERT_EQ(mkfifo((folder.path() / "pipe").c_str(), 0600), 0);
  EXPECT_TRUE(refuses_file(folder.path() / "pipe", NYBBLE_BAD_FILE, {"not a regular file"}));
}

TEST_F(Safetensors, RefusesADamagedHeader) {
  const auto record = [](const std::string& shape, const std::string& offsets) {
    return R"("t": {"dtype": "F32", "shape": [)" + shape + R"(], "data_offsets": [)" + offsets + "]}";
  };
  const auto refuses = [&](const std::string& records, Words words) {
    return refuses_file(with_header('{' + records + '}'), NYBBLE_BAD_FILE, words);
  };
  EXPECT_TRUE(refuses(R"("t": 1)", {"'t'", "needs a dtype"}));
  EXPECT_TRUE(refuses(record("-1", "0, 4"), {"needs a dtype"}));
  EXPECT_TRUE(refuses(record("1", "4, 0"), {"ascending"}));
  EXPECT_TRUE(refuses(record("4294967296, 4294967296", "0, 0"), {"2^48"}));
  EXPECT_TRUE(refuses(record("1", "18446744073709551608, 18446744073709551612"), {"gap"}));
  EXPECT_TRUE(refuses(record("1", "0, 4") + ',' + record("1", "4, 8"), {"overlap or leave a gap"}));
  EXPECT_TRUE(refuses_layer(Checkpoint(with_header('{' + record("3", "0, 8") + '}')), "t", NYBBLE_BAD_FILE,
                            {"8 bytes", "F32 [3] takes 12"}));
  EXPECT_TRUE(refuses_file(folder.write("a", bytes_of<uint64_t>(-4) + "{}"), NYBBLE_BAD_FILE, {"the limit"}));
  EXPECT_TRUE(refuses_file(folder.write("a", bytes_of<uint64_t>(3) + "{}"), NYBBLE_BAD_FILE, {"truncated"}));
}

}  // namespace
}  // namespace nybble::test
