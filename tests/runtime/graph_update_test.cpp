#include "runtime/support/targets.hpp"

namespace sluice::test {
namespace {

SLUICE_ON_CUDA(GraphUpdates);

TEST_P(GraphUpdates, NodesAreFoundInCaptureOrder) {
  const auto buffer = upload(stream(), {0});
  const Graph graph = stream().capture([&] {
    add().launch(stream(), {.block = {1}}, buffer, buffer, 1, 1);
    stream().fill(buffer, 0);
    stall(stream());
    add().launch(stream(), {.block = {2}}, buffer, buffer, 1, 1);
  });
  const auto nodes = graph.kernel_nodes();
  ASSERT_EQ(nodes.size(), 3);
  EXPECT_EQ(nodes[0].function(), add());
  EXPECT_EQ(nodes[1].function().name(), "stall");
  EXPECT_EQ(graph.find_kernel("add", 1).captured_config().block, Dim3{2});
  EXPECT_THAT([&] { (void)graph.find_kernel("add", 2); },
              fails_with(ErrorCode::MissingKernel, "at least 3 launches of 'add', got 2"));
  EXPECT_THAT([&] { (void)graph.find_kernel("mul"); }, fails_with(ErrorCode::MissingKernel, "mul"));
}

TEST_P(GraphUpdates, ChangeArgumentsAndSizesOfLaterLaunchesOnly) {
  const auto buffer = upload(stream(), {0, 0, 0, 0});
  const AddKernel kernel = add();
  const Graph graph = stream().capture([&] {
    kernel.launch(stream(), {}, buffer, buffer, 4, 1);
    kernel.launch(stream(), {}, buffer, buffer, 4, 10);
  });
  stall(stream());
  graph.launch(stream());
  kernel.update(graph, graph.find_kernel("add", 1), {.grid = {2}, .block = {2}}, buffer, buffer, 3,
                100);
  graph.launch(stream());
  EXPECT_EQ(download(stream(), buffer), (Ints{112, 100, 100, 0}));
}

TEST_P(GraphUpdates, HoldNewBuffersAndLetGoOfReplacedOnes) {
  const auto total = upload(stream(), {0, 0, 0});
  const Stream other = context().create_stream();
  const AddKernel kernel = add();
  const Graph graph = stream().capture(
      [&] { kernel.launch(stream(), {}, total, stream().allocate<int>(1000), 0, 0); });
  const KernelNode node = graph.find_kernel("add");
  stall(stream());
  for (int step = 0; step < 3; ++step) {
    kernel.update(graph, node, {}, total.slice(step, step + 1), upload(other, {step + 1}), 1, 0);
    graph.launch(stream());
  }
  EXPECT_EQ(download(stream(), total), (Ints{1, 2, 3}));
  EXPECT_EQ(settled_bytes(), 12 + 4);
}

TEST_P(GraphUpdates, ALaunchWaitsUntilANewBufferIsItsOwn) {
  const auto input = upload(stream(), {5});
  const AddKernel kernel = add();
  const Graph graph = stream().capture([&] { kernel.launch(stream(), {}, input, input, 1, 0); });
  graph.launch(stream());
  const Stream other = context().create_stream();
  {
    const auto earlier = other.allocate<int>(1);
    stall(other);
    other.fill(earlier, 1);
  }
  const auto output = other.allocate<int>(1);
  kernel.update(graph, graph.find_kernel("add"), {}, output, input, 1, 0);
  graph.launch(stream());
  stream().synchronize();
  EXPECT_EQ(download(other, output), Ints{5});
}

TEST_P(GraphUpdates, APinnedViewWaitsForTheNodeThatNowWritesIt) {
  const auto buffer = upload(stream(), {5});
  const PinnedBuffer pinned = context().allocate_pinned(DType::I32, {1});
  const AddKernel kernel = add();
  const Graph graph = stream().capture([&] { kernel.launch(stream(), {}, buffer, buffer, 1, 0); });
  kernel.update(graph, graph.find_kernel("add"), {}, pinned.view(), buffer, 1, 1);
  stall(stream());
  graph.launch(stream());
  EXPECT_EQ(pinned.wait_for<int>()[0], 6);
}

TEST_P(GraphUpdates, BadOnesChangeNothing) {
  const auto buffer = upload(stream(), {0});
  const AddKernel kernel = add();
  const auto capture = [&] {
    return stream().capture([&] { kernel.launch(stream(), {}, buffer, buffer, 1, 1); });
  };
  const KernelNode of_a_dropped_graph = capture().find_kernel("add");
  const Graph graph = capture();
  const KernelNode own = graph.find_kernel("add");
  const auto update = [&](const KernelNode& node, const LaunchConfig& config) {
    return [&, node, config] { kernel.update(graph, node, config, buffer, buffer, 1, 50); };
  };
  EXPECT_THAT(update(of_a_dropped_graph, {}), fails_with(ErrorCode::ForeignNode, "another"));
  EXPECT_THAT(update(own, {.grid = {0}}), fails_with(kInvalidArgument, "grid"));
  EXPECT_THAT(update(own, {.block = {2048}}), fails_with(kInvalidArgument, "block"));
  EXPECT_THAT(update(own, {.dependent = true}), fails_with(kInvalidArgument, "capture again"));
  EXPECT_THROW(update(own, {.grid = {2}, .cluster = {2}})(), Error);
  EXPECT_THAT([&] { Kernel<>(module(), "stall").update(graph, own, {}); },
              fails_with(kInvalidArgument, "another kernel"));
  EXPECT_THAT([&] { own.function().update(graph, own, {}, {}); },
              fails_with(kInvalidArgument, "expected 4 arguments, got 0"));
  graph.launch(stream());
  EXPECT_EQ(download(stream(), buffer), Ints{1});
}

}  // namespace
}  // namespace sluice::test
