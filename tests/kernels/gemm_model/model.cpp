// Runs a Plan without a GPU. The schedule and the kernels around the Hopper pipeline are the real ones; the
// pipeline itself is plain loops that read only what TMA would load, and hold it to TMA's rules.
#include <array>
#include <vector>

#include "gemm/elements.cuh"
#include "gemm/kernels.h"

namespace karat::kernels::pipeline {
namespace {

int h100_sms(const Launch& launch) { return launch.sm_cap > 0 ? std::min(launch.sm_cap, 132) : 132; }

void check_for_tma(const Operand& operand) {
  const Stack& values = operand.values;
  const auto is_pitch = [&](int64_t stride, int64_t extent) {
    return extent == 1 || stride * size_of(values.dtype) % 16 == 0;
  };
  const bool fits = operand.is_k_major ? values.col_stride == 1 && is_pitch(values.row_stride, values.rows)
                                       : values.row_stride == 1 && is_pitch(values.col_stride, values.cols) &&
                                             size_of(values.dtype) == 2;
  if (!fits || !is_pitch(values.batch_stride, operand.batches) ||
      reinterpret_cast<uintptr_t>(values.data) % 16 != 0 || values.dtype == DType::e2m1)
    throw Error("TMA cannot load an operand of the plan");
}

/// One step of an operand, with zeros outside its map.
std::vector<float> load_tile(const Operand& operand, const Job& job, int first_row, int rows, int terms) {
  const Stack& values = operand.values;
  const int batch = operand.batches > 1 ? job.batch : 0;
  if ((operand.is_k_major ? job.term : first_row) * size_of(values.dtype) % 16 != 0)
    throw Error("TMA cannot start a box within 16 bytes");
  std::vector<float> tile(static_cast<size_t>(rows) * terms);
  for (int i = 0; i < rows && first_row + i < values.rows && batch < operand.batches; ++i) {
    for (int p = std::max(-job.term, 0); p < terms && job.term + p < values.cols; ++p)
      tile[i * terms + p] = load_element(values, values.index(batch, first_row + i, job.term + p));
  }
  return tile;
}

float scale_at(const Plan& plan, const Operand& operand, const Job& job, int term, int row) {
  const Stack& stack = operand.scales.stack;
  const int64_t first =
      stack.index(operand.batches > 1 ? job.batch : 0, 0, (job.term + term) / plan.run_terms());
  const float* run = static_cast<const float*>(stack.data) + first;
  if (operand.scales.is_bulk && (reinterpret_cast<uintptr_t>(run) % 16 != 0 || operand.scales.rows % 4 != 0))
    throw Error("the copy engine cannot load scales of the plan");
  return run[row / operand.scales.block_rows * stack.row_stride];
}

void add_step(const Plan& plan, const Job& job, int rows, int cols, std::vector<float>& sums,
              std::vector<float>& squares) {
  const int terms = plan.schedule.step_terms;
  const int run = std::min(terms, plan.run_terms());
  const std::vector<float> a = load_tile(plan.a, job, job.row, rows, terms);
  const std::vector<float> b = load_tile(plan.b, job, job.col, cols, terms);
  for (int i = 0; i < rows; ++i) {
    for (int p = 0; p < terms; ++p) squares[i] += a[i * terms + p] * a[i * terms + p];
    for (int j = 0; j < cols; ++j) {
      for (int first = 0; first < terms; first += run) {
        std::array<float, 8> lanes{};  // which the compiler makes a vector
        for (int p = first; p < first + run; p += 8) {
          for (int lane = 0; lane < 8; ++lane)
            lanes[lane] += a[i * terms + p + lane] * b[j * terms + p + lane];
        }
        float partial = 0;
        for (const float lane : lanes) partial += lane;
        const float scale = plan.product.is_scaled ? scale_at(plan, plan.a, job, first, job.row + i) *
                                                         scale_at(plan, plan.b, job, first, job.col + j)
                                                   : 1;
        sums[i * cols + j] = std::fma(scale, partial, sums[i * cols + j]);
      }
    }
  }
}

void run_job(const Plan& plan, const Job& job) {
  const int rows = std::min(job.row_end - job.row, kTileM);
  const int cols = std::min(static_cast<int>(plan.product.n) - job.col, plan.schedule.tile_n);
  if (rows <= 0) return;
  std::vector<float> sums(static_cast<size_t>(rows) * cols);
  std::vector<float> squares(rows);
  for (Job step = job; step.steps > 0; --step.steps, plan.schedule.advance(step))
    add_step(plan, step, rows, cols, sums, squares);
  for (int i = 0; i < rows; ++i) {
    if (plan.method == Method::prenorm && job.col == 0)
      store_float(plan.squares.data, plan.squares.index(job.d_batch, job.row + i, 0), DType::f32, squares[i]);
    for (int j = 0; j < cols; ++j) {
      const int64_t col = plan.schedule.splits == 1 ? plan.product.gapped_column(job.col + j) : job.col + j;
      const float addend =
          plan.c.data != nullptr ? load_element(plan.c, plan.c.index(job.d_batch, job.row + i, col)) : 0;
      store_float(plan.d.data, plan.d.index(job.d_batch, job.row + i, col), plan.d.dtype,
                  sums[i * cols + j] + addend);
    }
  }
}

void model_kernel(const Plan& plan) {
  const Schedule& schedule = plan.schedule;
  const int panels = schedule.count_panels();
  const auto block = static_cast<int>(blockIdx.x);
  for (int index = block / schedule.cluster_size; index < schedule.count_jobs(panels);
       index += schedule.clusters)
    run_job(plan, schedule.job(index, block % schedule.cluster_size, panels));
}

}  // namespace

const char* hopper_declines(const Product& product) { return declines(product); }

size_t hopper_workspace_bytes(const Product& product, const Launch& launch, Splitting splitting) {
  return make_plan(product, launch, h100_sms(launch), splitting).workspace_bytes;
}

void run_hopper(const Product& product, const Launch& launch, Splitting splitting) {
  const Plan plan = make_plan(product, launch, h100_sms(launch), splitting);
  check_for_tma(plan.a);
  check_for_tma(plan.b);
  list_groups(plan, launch);
  stage_values(plan, launch);
  stage_scales(plan, launch);
  launch_kernel(model_kernel, {static_cast<unsigned>(plan.schedule.clusters * plan.schedule.cluster_size), 1},
                launch, plan);
  add_splits(plan, launch);
}

}  // namespace karat::kernels::pipeline
