// The JSON forms of reports and benchmarks.
#include <fstream>
#include <nlohmann/json.hpp>

#include "karat_version.h"
#include "reference/core/error.h"
#include "tools/runner/bench.h"
#include "tools/runner/report.h"

namespace karat {
namespace {

using Json = nlohmann::ordered_json;

// Each list of fields serves both writing and reading.

template <class T, class Field>
void tally_fields(T& tally, const Field& field) {
  field("passed", tally.passed);
  field("failed", tally.failed);
  field("unsupported", tally.unsupported);
  field("weak", tally.weak);
  field("sampled", tally.sampled);
  field("bound_use", tally.bound_use);
  field("noise_use", tally.noise_use);
}

template <class T, class Field>
void failure_fields(T& failure, const Field& field) {
  field("op", failure.op);
  field("case", failure.case_line);
  field("kernel", failure.kernel);
  field("kind", failure.kind);
  field("message", failure.message);
  field("shrunk_from", failure.shrunk_from);
  field("shrink_runs", failure.shrink_runs);
  field("replay", failure.replay);
  field("saved_as", failure.saved_as);
}

template <class T, class Field>
void run_fields(T& report, const Field& field) {
  field("backend", report.backend);
  field("device", report.device);
  field("versions", report.versions);
  field("allowances", report.allowances);
  field("tolerance_overrides", report.tolerance_overrides);
  field("notes", report.notes);
  field("campaign", report.campaign);
  field("shard_index", report.shard_index);
  field("shard_count", report.shard_count);
  field("cases_done", report.cases_done);
  field("seconds", report.seconds);
}

auto writing_to(Json& json) {
  return [&json](const char* name, const auto& value) { json[name] = value; };
}

auto reading_from(const Json& json) {
  return [&json](const char* name, auto& value) { value = json.value(name, value); };
}

Json tally_json(const Tally& tally) {
  Json json;
  tally_fields(tally, writing_to(json));
  return json;
}

Json report_json(const Report& report) {
  Json json = {{"format_version", kReportFormatVersion}, {"karat_version", KARAT_VERSION}};
  run_fields(report, writing_to(json));
  json["summary"] = tally_json(report.summary());
  json["ops"] = Json::object();
  for (const auto& [name, tally] : report.ops) {
    json["ops"][name] = tally_json(tally);
    json["ops"][name]["kernels"] = Json::object();
    for (const auto& [kernel, counts] : tally.kernels)
      json["ops"][name]["kernels"][kernel] = tally_json(counts);
  }
  json["failures"] = Json::array();
  for (const Failure& failure : report.failures)
    failure_fields(failure, writing_to(json["failures"].emplace_back()));
  return json;
}

/// A kernel's message need not be valid UTF-8.
std::string dump(const Json& json) { return json.dump(2, ' ', false, Json::error_handler_t::replace) + "\n"; }

}  // namespace

std::string to_json(const Report& report) { return dump(report_json(report)); }

std::string to_json(const Report& report, const std::vector<BenchRow>& rows) {
  Json json = report_json(report);
  json["rows"] = Json::array();
  for (const BenchRow& row : rows) {
    json["rows"].push_back({{"case", row.case_line},
                            {"kernel", row.kernel},
                            {"us", row.us},
                            {"peer", row.peer},
                            {"peer_us", row.peer_us},
                            {"ratio", row.ratio()},
                            {"bytes", row.bytes},
                            {"flops", row.flops}});
  }
  return dump(json);
}

Report read_report(const std::filesystem::path& file) {
  std::ifstream stream(file);
  if (!stream || is_directory(file)) fail("{}: cannot be read", file.string());
  try {
    const Json json = Json::parse(stream);
    if (const int version = json.at("format_version"); version > kReportFormatVersion) {
      fail("{}: its format version is {}, newer than the {} that this karat reads", file.string(), version,
           kReportFormatVersion);
    }
    Report report;
    run_fields(report, reading_from(json));
    for (const auto& op : json.at("ops").items()) {
      OpTally& tally = report.ops[op.key()];
      tally_fields(tally, reading_from(op.value()));
      const Json kernels = op.value().value("kernels", Json::object());
      for (const auto& kernel : kernels.items())
        tally_fields(tally.kernels[kernel.key()], reading_from(kernel.value()));
    }
    for (const Json& failure : json.at("failures"))
      failure_fields(report.failures.emplace_back(), reading_from(failure));
    return report;
  } catch (const Json::exception& error) {
    fail("{}: damaged, or not a karat report: {}", file.string(), error.what());
  }
}

}  // namespace karat
