#include "gemm/plan.h"

#include <numeric>

#include "gemm/workspace.h"

namespace karat::kernels::pipeline {
namespace {

/// Coordinates and job numbers are 32-bit, with room for padding.
constexpr int64_t kLongest = (int64_t{1} << 31) - 4096;
/// Padding shorter segments to kShortRun would waste more than the tensor cores gain.
constexpr int kShortestSegment = 8;

int64_t count_of(int64_t x, int64_t each) { return (x + each - 1) / each; }
int64_t round_up(int64_t x, int64_t each) { return count_of(x, each) * each; }

bool groups_terms(const Product& p) {
  return p.batching == Batching::k_contiguous || p.batching == Batching::k_packed;
}

bool groups_rows(const Product& p) {
  using enum Batching;
  return p.batching == m_contiguous || p.batching == m_psum || p.batching == m_masked || p.batching == ragged;
}

/// The longest runs of terms in which neither scale changes; 0 if none ever does.
int64_t segment_of(const Product& p) {
  const auto period = [&](const Factor& factor) { return factor.block_terms < p.k ? factor.block_terms : 0; };
  return p.is_scaled ? std::gcd(period(p.a), period(p.b)) : 0;
}

bool has_column_blocks(const Product& p) { return p.b.block_rows >= p.n || p.b.block_rows % 64 == 0; }

/// Whether the scales are f32, and each four rows of them contiguous and aligned.
bool has_row_vectors(const Stack& scales) {
  const int64_t pitches = scales.batch_stride | (scales.cols > 1 ? scales.col_stride : 0) | scales.rows;
  return scales.dtype == DType::f32 && scales.row_stride == 1 && pitches % 4 == 0 &&
         reinterpret_cast<uintptr_t>(scales.data) % 16 == 0;
}

bool can_scale_last(const Product& p) {
  const auto has_row_scales = [](const Factor& factor) {
    return factor.scales.dtype == DType::f32 && !factor.is_swizzled &&
           (factor.block_rows == 1 || factor.block_rows >= factor.values.rows);
  };
  return p.is_scaled && segment_of(p) == 0 && !groups_terms(p) && p.batching != Batching::summed &&
         has_row_scales(p.a) && has_row_scales(p.b);
}

/// The same product of 16-bit operands in the workspace, where it has e4m3 scales or only B has any. Any code
/// times an e4m3 scale is exact in bf16, and multiplies twice as fast so as it would in runs of 16 terms.
Product widened(Product p, Workspace& workspace) {
  const bool a_has_codes = size_of(p.a.values.dtype) == 1;
  if (!p.is_scaled || (a_has_codes && (p.a.scales.dtype != DType::e4m3 || p.b.scales.dtype != DType::e4m3)))
    return p;
  const DType dtype = a_has_codes ? DType::bf16 : p.a.values.dtype;
  const auto wide = [&](const Factor& factor) {
    const int64_t batches = (factor.values.batch_stride | factor.scales.batch_stride) != 0 ? p.g : 1;
    const int64_t rows = factor.values.rows;
    const int64_t pitch = round_up(p.k, 8);
    void* data = workspace.take<char>(batches * rows * pitch * size_of(dtype));
    return Factor{.values = {data, dtype, rows, p.k, batches > 1 ? rows * pitch : 0, pitch, 1}};
  };
  if (a_has_codes) p.a = wide(p.a);
  p.b = wide(p.b);
  p.is_scaled = false;
  return p;
}

Method method_of(const Product& p) {
  if (p.batching == Batching::k_splits) return Method::prenorm;
  if (!p.is_scaled) return Method::plain;
  if (p.has_integers()) return Method::integers;
  if (segment_of(p) % kStepBytes != 0) return Method::short_runs;
  return has_column_blocks(p) || can_scale_last(p) ? Method::block_scales : Method::column_scales;
}

TermMap term_map_of(const Product& p) {
  TermMap terms = {.k = static_cast<int>(p.k),
                   .step_terms = kStepBytes / size_of(p.a.values.dtype),
                   .g = static_cast<int>(p.g)};
  if (const int64_t segment = segment_of(p); segment % kShortRun != 0) {
    terms.segment = static_cast<int>(segment);
    terms.padded_segment = static_cast<int>(round_up(segment, kShortRun));
  }
  return terms;
}

/// In one batch of the staged operands.
int64_t count_steps(const Product& p, const TermMap& terms) {
  return count_of(terms.staged_terms(p.k), terms.step_terms) + (groups_terms(p) ? p.g : 0);
}

/// No valid grouping makes more panels of `rows` rows.
int64_t most_panels(const Product& p, int rows) {
  if (p.batching == Batching::m_masked) return p.g * count_of(p.m, rows);
  return p.m / rows + (p.batching == Batching::m_contiguous ? count_of(p.m, p.align) : p.g);
}

/// The operand in place, or marked as staged if that is not possible.
Operand in_place(const Product& p, const Factor& factor) {
  const Stack& values = factor.values;
  const int size = size_of(values.dtype);
  const bool has_batches = values.batch_stride != 0 || factor.scales.batch_stride != 0;
  Operand operand = {.values = values, .batches = has_batches ? static_cast<int>(p.g) : 1};
  const auto is_pitch = [&](int64_t stride, int64_t extent) {
    return extent == 1 || (stride > 0 && stride * size % 16 == 0 && stride * size < int64_t{1} << 40);
  };
  const bool is_mn_major = size == 2 && p.batching != Batching::k_splits && values.row_stride == 1 &&
                           is_pitch(values.col_stride, p.k);
  operand.is_k_major = values.col_stride == 1 && is_pitch(values.row_stride, values.rows) && !groups_terms(p);
  operand.is_staged = !(operand.is_k_major || is_mn_major) || values.dtype == DType::e2m1 ||
                      p.batching == Batching::k_packed ||
                      reinterpret_cast<uintptr_t>(values.data) % 16 != 0 ||
                      !is_pitch(values.batch_stride, operand.batches);
  return operand;
}

void move_to_workspace(Operand& operand, int64_t staged_terms, Workspace& workspace) {
  const DType dtype = operand.values.dtype == DType::e2m1 ? DType::e4m3 : operand.values.dtype;
  const int64_t rows = operand.values.rows;
  const int64_t cols = round_up(staged_terms, kStepBytes / size_of(dtype));
  operand.values = {workspace.take<char>(operand.batches * rows * cols * size_of(dtype)),
                    dtype,
                    rows,
                    cols,
                    rows * cols,
                    cols,
                    1};
  operand.is_k_major = true;
}

void place_operands(Plan& plan, const Target& target, Splitting splitting, Workspace& workspace) {
  const Product& p = plan.product;
  Schedule& schedule = plan.schedule;
  plan.a = in_place(p, p.a);
  plan.b = in_place(p, p.b);
  for (Operand* operand : {&plan.a, &plan.b}) {
    const Stack& values = operand->values;
    const int64_t line_bytes = (operand->is_k_major ? values.cols : values.rows) * size_of(values.dtype);
    if (!target.has_tma && line_bytes % 16 != 0) operand->is_staged = true;
    // TMA is slow on lines of 32 bytes or less, above all where every block reads the same ones.
    if (target.has_tma && splitting == Splitting::allowed && schedule.walk == Walk::batches &&
        !operand->is_k_major && line_bytes <= 32 && std::max(p.m, p.n) >= 1024 && p.k >= 512)
      operand->is_staged = true;
  }
  // TMA starts a box at a multiple of 16 bytes along its contiguous axis, and a group at any row.
  if (groups_rows(p) && !plan.a.is_k_major) plan.a.is_staged = true;
  // Padding moves terms, and has to move them alike in both operands.
  if (plan.terms.segment != plan.terms.padded_segment ||
      (groups_terms(p) && (plan.a.is_staged || plan.b.is_staged)))
    plan.a.is_staged = plan.b.is_staged = true;
  if (groups_terms(p)) schedule.walk = plan.a.is_staged ? Walk::staged_groups : Walk::shifted_groups;
  const auto is_contiguous = [](const Stack& values) {
    return values.col_stride == 1 && values.dtype != DType::e2m1 &&
           reinterpret_cast<uintptr_t>(values.data) % 16 == 0;
  };
  plan.terms.has_groups_in_place = p.batching == Batching::k_packed && target.has_tma &&
                                   plan.terms.segment == plan.terms.padded_segment &&
                                   is_contiguous(p.a.values) && is_contiguous(p.b.values);
  if (plan.terms.has_groups_in_place) plan.group_maps = workspace.take<char>(p.g * kGroupMapBytes);
  for (Operand* operand : {&plan.a, &plan.b}) {
    if (operand->is_staged)
      move_to_workspace(*operand, int64_t{schedule.steps} * schedule.step_terms, workspace);
    if (schedule.walk != Walk::shifted_groups) continue;
    operand->batches = static_cast<int>(p.k) + 1;
    operand->values.batch_stride = p.k > 1 ? operand->values.col_stride : 16;
  }
}

/// `is_per_row` says that the pipeline wants a scale for each of a tile's rows, and not one for each block.
ScaleSource place_scales(const Plan& plan, const Factor& factor, int batches, bool is_per_row,
                         Workspace& workspace) {
  const Product& p = plan.product;
  const auto rows = static_cast<int>(factor.values.rows);
  ScaleSource source = {
      .stack = factor.scales, .rows = rows, .block_rows = static_cast<int>(factor.block_rows)};
  source.per_block = Reciprocal(source.block_rows);
  if (factor.block_terms >= p.k) source.stack.col_stride = 0;
  if (factor.block_rows >= rows) source.stack.row_stride = 0;
  if (plan.scales_last) return source;
  source.is_bulk = is_per_row && factor.block_rows == 1 && has_row_vectors(source.stack);
  const bool follows_steps = plan.method != Method::short_runs && !groups_terms(p) && !factor.is_swizzled &&
                             (factor.block_terms == kStepBytes || factor.block_terms >= p.k);
  const bool follows_rows = !is_per_row || factor.block_rows == 1 || factor.block_rows >= rows;
  // Gathering a scale for each row slows the steps by up to 4% on an H100, which a long product does not
  // repay.
  constexpr double kLongProduct = 0x1p38;
  const bool gathers_long = is_per_row && !source.is_bulk && source.stack.row_stride != 0 &&
                            static_cast<double>(p.m * p.n) * static_cast<double>(p.k) >= kLongProduct;
  if (factor.scales.dtype == DType::f32 && follows_steps && follows_rows && !gathers_long) return source;

  const int64_t runs = int64_t{plan.schedule.steps} * (kStepBytes / plan.run_terms());
  const int64_t pitch = round_up(is_per_row ? rows : factor.scales.rows, 4);
  return {.stack = {workspace.take<float>(batches * runs * pitch), DType::f32, pitch, runs, runs * pitch, 1,
                    pitch},
          .rows = is_per_row ? static_cast<int>(pitch) : rows,
          .block_rows = is_per_row ? 1 : source.block_rows,
          .per_block = is_per_row ? Reciprocal() : source.per_block,
          .is_staged = true,
          .is_bulk = is_per_row};
}

/// Whether an output is absent, or has rows of whole, aligned packs of eight.
bool has_packs(const Product& p, const Stack& stack) {
  const int64_t steps = (p.g > 1 ? stack.batch_stride : 0) | (stack.rows > 1 ? stack.row_stride : 0);
  return stack.data == nullptr ||
         (stack.col_stride == 1 && stack.cols % 8 == 0 &&
          (reinterpret_cast<uintptr_t>(stack.data) | steps * size_of(stack.dtype)) % 16 == 0);
}

/// Whether a pipeline that has instances for it can apply the activation.
bool can_fuse(const Plan& plan) {
  const Product& p = plan.product;
  const bool splits_blocks = p.gates_halves() && !plan.scales_last && p.b.block_rows < p.n && p.n % 128 != 0;
  return (p.finish == Finish::activate || (p.finish == Finish::gradient && !p.activation.gated)) &&
         (plan.method == Method::plain || (plan.method == Method::block_scales && !splits_blocks)) &&
         p.c.data == nullptr && size_of(p.d.dtype) == 2 && has_packs(p, p.d) && has_packs(p, p.aux);
}

void place_output(Plan& plan, Workspace& workspace) {
  const Product& p = plan.product;
  plan.d_batches = p.batching == Batching::m_masked ? static_cast<int>(p.g) : plan.schedule.slabs;
  plan.c = p.c;
  plan.d = p.d;
  plan.squares = p.squares;
  if (plan.schedule.splits == 1) plan.adjustment = {p.alpha, p.beta, p.bias, p.zeros};
  if (p.zeros.data != nullptr) plan.adjustment.column_sums = workspace.take<int>(p.n);
  plan.defers = plan.schedule.splits > 1 || (p.finish != Finish::none && !plan.fuses);
  if (!plan.defers) return;
  const auto parts = [&](int64_t cols) {
    const int64_t pitch = round_up(cols, 8);
    return Stack{
        workspace.take<float>(plan.d_batches * p.m * pitch), DType::f32, p.m, cols, p.m * pitch, pitch, 1};
  };
  plan.c = {};
  plan.d = parts(p.n);
  if (plan.method == Method::prenorm) plan.squares = parts(1);
}

Load load_of(const Product& p, const Schedule& schedule, const Launch& launch) {
  Load load = {p.g, p.m, p.n, schedule.steps};
  if (p.batching == Batching::summed) load = {1, p.m, p.n, p.g * schedule.steps};
  if (p.batching == Batching::k_splits || groups_terms(p)) load.steps = count_of(schedule.steps, p.g);
  if (groups_rows(p) && p.batching != Batching::m_masked) load.rows = count_of(p.m, p.g);
  if (groups_rows(p) && launch.expected_m > 0) load.rows = std::min<int64_t>(launch.expected_m, p.m);
  return load;
}

void choose_tiles(Plan& plan, const Launch& launch, int sms, Splitting splitting, ChooseTiles choose) {
  const Product& p = plan.product;
  Schedule& schedule = plan.schedule;
  const Load load = load_of(p, schedule, launch);
  const bool may_split = splitting == Splitting::allowed && !groups_rows(p) && !groups_terms(p) &&
                         !plan.fuses && plan.method != Method::integers;
  schedule = choose(plan, load, sms, may_split);
  schedule.prepare();
  schedule.slabs = groups_rows(p) ? 1 : static_cast<int>(load.products) * schedule.splits;
  plan.panel_capacity =
      static_cast<int>(groups_rows(p) ? most_panels(p, schedule.panel_rows()) : schedule.slab_panels);
  const int jobs = schedule.count_jobs(plan.panel_capacity);
  schedule.clusters = std::min(schedule.clusters, jobs);
  // The fewest clusters that need no more waves leave more power and L2 to each.
  if (!groups_rows(p) && !groups_terms(p))
    schedule.clusters = static_cast<int>(count_of(jobs, count_of(jobs, schedule.clusters)));
}

}  // namespace

bool Plan::can_transpose() const {
  const Product& p = product;
  const bool has_vectors = size_of(p.d.dtype) == 2 && has_packs(p, p.d) && p.m > 1 && p.d.row_stride >= p.n &&
                           p.d.row_stride < kLongest;
  const bool is_elementwise = p.finish == Finish::none || (fuses && !p.is_gated() && p.aux.data == nullptr);
  return schedule.walk == Walk::batches && p.g == 1 && (method == Method::plain || scales_last) &&
         p.zeros.data == nullptr && p.c.data == nullptr && p.gaps.mid == 0 && is_elementwise && has_vectors;
}

const char* declines(const Product& given) {
  Workspace unused(nullptr);
  const Product p = widened(given, unused);
  if (p.is_empty() || p.k == 0 || p.g == 0) return "the product is empty";
  if (p.a.values.dtype == DType::f32 && !p.tf32) return "tensor cores have no f32 products";
  if (p.has_integers() && !can_scale_last(p))
    return "i8 needs plain scales for each row and column, or for the tensor";
  if (const int64_t segment = segment_of(p); segment > 0 && segment < kShortestSegment)
    return "the blocks of a and b along k have no common divisor of at least 8";
  const char* too_large = "a dim, or the number of tiles or steps, is 2^31 or more";
  if (std::max({p.g, p.m, p.n, p.k, p.d.cols}) > kLongest) return too_large;
  const TermMap terms = term_map_of(p);
  const int64_t steps = count_steps(p, terms);
  const int64_t panels = groups_rows(p) ? most_panels(p, kTileM / 2) : p.g * count_of(p.m, kTileM / 2);
  const int64_t tiles_across = count_of(p.n, 32);
  const bool fits = steps <= kLongest / terms.step_terms && panels <= kLongest / tiles_across &&
                    (p.batching != Batching::summed || steps <= kLongest / p.g);
  return fits ? nullptr : too_large;
}

Plan make_plan(const Product& given, const Launch& launch, int sms, Splitting splitting,
               const Target& target) {
  Workspace workspace(launch.workspace);
  const Product product = widened(given, workspace);
  Plan plan = {.product = product,
               .method = method_of(product),
               .scales_last = can_scale_last(product),
               .terms = term_map_of(product)};
  Schedule& schedule = plan.schedule;
  schedule = {.d_has_batches = product.batching == Batching::m_masked,
              .m = static_cast<int>(product.m),
              .g = static_cast<int>(product.g),
              .step_terms = plan.terms.step_terms,
              .steps = static_cast<int>(count_steps(product, plan.terms))};
  if (product.batching == Batching::summed) schedule.walk = Walk::summed;
  if (product.batching == Batching::k_splits) schedule.walk = Walk::k_splits;
  if (groups_rows(product)) schedule.walk = Walk::panels;
  if (product.a.values.dtype != given.a.values.dtype) plan.narrow[0] = given.a;
  if (product.b.values.dtype != given.b.values.dtype) plan.narrow[1] = given.b;
  plan.fuses = target.can_fuse && can_fuse(plan);
  schedule.pairs_halves = plan.fuses && product.gates_halves();

  place_operands(plan, target, splitting, workspace);
  choose_tiles(plan, launch, sms, splitting, target.choose_tiles);
  if (groups_rows(product)) {
    schedule.panel_count = workspace.take<int>(1);
    schedule.panels = workspace.take<Panel>(plan.panel_capacity);
  }
  if (groups_terms(product)) plan.terms.groups = schedule.groups = workspace.take<TermGroup>(product.g);
  if (product.is_scaled) {
    plan.a.scales = place_scales(plan, product.a, plan.a.batches, true, workspace);
    plan.b.scales =
        place_scales(plan, product.b, plan.b.batches, plan.method != Method::block_scales, workspace);
  }
  place_output(plan, workspace);
  plan.workspace_bytes = workspace.used();
  return plan;
}

}  // namespace karat::kernels::pipeline
