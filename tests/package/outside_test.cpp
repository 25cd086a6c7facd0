// What the installed program says about this project's libraries, which lie in the working directory.
#include <karat/gtest.h>

#include <filesystem>

namespace {

using Words = std::vector<std::string>;

Words operator+(Words words, const Words& more) {
  words.insert(words.end(), more.begin(), more.end());
  return words;
}

void expect(const Words& arguments, int status, const Words& phrases = {}) {
  const karat::gtest::Outcome outcome = karat::gtest::run(arguments);
  SCOPED_TRACE(testing::PrintToString(arguments) + "\n" + outcome.output);
  EXPECT_EQ(outcome.status, status);
  for (const std::string& phrase : phrases)
    EXPECT_NE(outcome.output.find(phrase), std::string::npos) << phrase;
}

const Words kFuzz = {"fuzz", "--cases", "200", "--fail-fast"};
const Words kFewRows = {"--where", "rows<=64"};
const Words kSurprises = {"--backend", "./libsurprises_emulator.so"};
const Words kOwnOps = {"--own-ops", "libown_ops.so"};
const Words kOwnKernels = kOwnOps + Words{"--backend", "./libown_emulator.so"};

TEST(Softmax, TheBugIsFoundAndShrunk) {
  expect(kFuzz + kFewRows + Words{"--backend", "./libsoftmax_emulator.so", "--kernel", "buggy"}, 1,
         {"FAIL  softmax_fwd / buggy", "wrong_value", "shrunk from", " cols=1 values="});
}

TEST(Softmax, TheFixPassesInTheEmulator) {
  KARAT_ASSERT_PASSES("run", "softmax_fwd rows=1 cols=1 values=offset:0", "--backend",
                      "./libsoftmax_emulator.so", "--kernel", "fixed");
}

TEST(Softmax, TheFixPassesOnTheGpu) {
  KARAT_ASSERT_PASSES("fuzz", "--cases", "200", "--backend", "./libsoftmax_cuda.so", "--kernel", "fixed");
}

TEST(OwnOps, EachWrongKernelFailsAndItsReplayCommandLoadsTheOps) {
  for (const std::string op : {"rope", "cross_entropy", "add_rmsnorm", "greedy_step"}) {
    const Words few_rows = op == "rope" ? Words{"--where", "tokens<=64"} : kFewRows;
    expect(kFuzz + few_rows + kOwnKernels + Words{"--op", op, "--kernel", "wrong"}, 1,
           {"FAIL  " + op + " / wrong", "wrong_value", "--own-ops libown_ops.so"});
  }
}

TEST(OwnOps, HaveGoldens) {
  const Words goldens = {"--op", "rope", "--dir", "it's a folder"};
  std::filesystem::remove_all(goldens.back());
  expect(Words{"golden", "check"} + kOwnOps + goldens, 1, {"missing"});
  expect(Words{"golden", "add", "rope tokens=2 heads=1 pairs=3 dtype=bf16"} + kOwnOps + goldens, 0);
  expect(Words{"golden", "check"} + kOwnOps + goldens, 0);
  expect(Words{"verify", "--suite", "goldens", "--kernel", "correct"} + kOwnKernels + goldens, 0,
         {"2 passed"});
}

TEST(OwnOps, ABadLibraryIsNamedWithTheCause) {
  expect({"list", "--own-ops", "absent.so"}, 2, {"absent.so: no such file"});
  expect({"list", "--own-ops", "libwrong_abi.so"}, 2, {"does not export karat_declare_ops"});
  expect({"list", "--own-ops", "libold_ops.so"}, 2, {"built for karat 0.0.1"});
  expect(Words{"list"} + kOwnOps + kOwnOps, 2, {"already an op named 'rope'"});
  const Words regen = {"golden", "regen", "--own-ops", "libcareless_ops.so", "--dir", "careless", "--op"};
  expect(regen + Words{"forgets_output"}, 2, {"forgets_output: ", "make_exact on the output y"});
  expect(regen + Words{"misnames_output"}, 2, {"misnames_output: its reference asks for a tensor"});
}

TEST(Allowances, AKernelThatRoundsTwiceIsToldWhichItNeeds) {
  for (const std::string op : {"activation_fwd", "rmsnorm_fwd"}) {
    const Words fuzz = kFuzz + kFewRows + kSurprises + Words{"--op", op, "--kernel", "rounds_twice"};
    expect(fuzz, 1, {"passes with --allow narrow_intermediates"});
    expect(fuzz + Words{"--allow", "narrow_intermediates"}, 0);
  }
}

TEST(Strict, IgnoresTheKernelsOwnAllowances) {
  const Words run = Words{"run", "activation_fwd rows=8 cols=64 kind=swiglu dtype=bf16"} + kSurprises +
                    Words{"--kernel", "declares_allowance"};
  expect(run, 0, {"declares the allowance narrow_intermediates"});
  expect(run + Words{"--strict"}, 1, {"wrong_value"});
  expect(run + Words{"--strict", "--allow", "narrow_intermediates"}, 0);
}

TEST(Strict, FailsADeclinedCase) {
  const Words run = Words{"run", "add n=13", "--kernel", "with_workspace"} + kSurprises;
  expect(run, 2, {"unsupported: 13 is unlucky", "nothing ran"});
  expect(run + Words{"--strict"}, 1, {"declined", "13 is unlucky"});
}

TEST(Wrappers, ASlipIsNamed) {
  const Words run = Words{"run", "add n=4 dtype=f16"} + kSurprises;
  expect(run + Words{"--kernel", "any_dtype"}, 1, {"has elements of 2 bytes, but is read as a type of 4"});
  expect(run + Words{"--kernel", "misnames_tensor"}, 1, {"no tensor 'x'; it has a b y"});
}

TEST(Backends, ABadLibraryIsNamedWithTheCause) {
  const auto expect_refusal = [](const std::string& name, const std::string& cause) {
    const std::string library = "lib" + name + ".so";
    expect({"verify", "--backend", library}, 2, {library, cause});
  };
  expect_refusal("wrong_abi", "ABI version must be 1, got 99");
  expect_refusal("no_entry", "does not export karat_get_backend");
  expect_refusal("undefined_symbol", "undefined symbol: never_defined");
  expect_refusal("unknown_op", "unknown op 'softmax'");
  expect_refusal("bad_where", "'dtpye'; did you mean 'dtype'?");
  expect({"verify", "--backend", "libbad_allowance.so"}, 2, {"'fastmath'; did you mean 'fast_math'?"});
}

}  // namespace
