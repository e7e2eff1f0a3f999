#include <pybind11/functional.h>
#include <pybind11/numpy.h>
#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>

#include <algorithm>
#include <filesystem>

#include "bindings/bindings.h"
#include "cpu/backend.h"
#include "engine/device.h"
#include "engine/scheduler.h"
#include "platform/nvidia_gpu.h"

namespace py = pybind11;
using namespace py::literals;

namespace draftline::bindings {
namespace {

using Ids = std::vector<int32_t>;
using Unlocked = py::call_guard<py::gil_scoped_release>;

// With a token map, the drafter is an ordinary model.
std::shared_ptr<Engine> open_engine(const FileOrPath& target,
                                    const std::optional<FileOrPath>& drafter,
                                    const std::string& device, int threads,
                                    const std::string& kernels, const DraftOptions& draft_options,
                                    std::optional<TokenMap> token_map) {
  const py::gil_scoped_release unlocked;
  auto backend = open_backend({device, threads, kernels});
  const auto file = open_file(target), drafter_file = drafter ? open_file(*drafter) : nullptr;
  auto engine = std::make_shared<Engine>(std::move(backend), *file,
                                         token_map ? nullptr : drafter_file.get(), draft_options);
  engine->file = file;
  if (device == "auto" && !engine->is_gpu() && has_nvidia_gpu())
    engine->passed_over = cuda_unavailable_reason();
  if (drafter && token_map) engine->load_model_drafter(drafter_file->path(), std::move(*token_map));
  return engine;
}

void check_context(Engine& engine, int context, DraftSource source) {
  const std::scoped_lock lock(engine.mutex());
  engine.check_context(context, source == DraftSource::Model);
}

std::shared_ptr<Session> open_session(const std::shared_ptr<Engine>& engine,
                                      std::optional<int> context, DraftSource source,
                                      DraftFunction function, std::optional<int> draft_tokens,
                                      Commit commit, bool lookup) {
  const py::gil_scoped_release unlocked;
  auto session = std::make_shared<Session>(
      engine, SessionOptions{context, source, std::move(function), draft_tokens, commit, lookup});
  if (context) check_context(*engine, *context, source);
  return session;
}

void eval_into(Session& session, const Ids& ids, py::array_t<float, py::array::c_style>& out) {
  if (out.size() != std::ssize(ids) * session.vocabulary()) {
    fail(Fault::Argument, "the output array has the wrong size");
  }
  float* destination = out.mutable_data();
  const py::gil_scoped_release unlocked;
  session.eval(ids, [&](std::span<const float> logits) { std::ranges::copy(logits, destination); });
  if (std::any_of(destination, destination + ids.size() * session.vocabulary(),
                  [](float x) { return !(x < HUGE_VALF); })) {
    session.rewind(static_cast<int>(session.tokens().size() - ids.size()));
    session.evict();
    fail(Fault::Numeric, "the logits are not finite");
  }
}

void step(Session& session, const Ids& ids, bool deliver) {
  if (deliver) {
    session.eval(ids, [](std::span<const float>) {});
  } else {
    session.eval(ids, nullptr);
  }
}

template <std::vector<uint16_t> (Session::*Read)()>
py::bytes state(Session& session) {
  std::vector<uint16_t> halves;
  {
    const py::gil_scoped_release unlocked;
    halves = (session.*Read)();
  }
  return {reinterpret_cast<const char*>(halves.data()), halves.size() * sizeof(uint16_t)};
}

py::list state_parts(const Engine& engine, int length) {
  py::list parts;
  for (const auto& [name, first, stride, rows, row_bytes] : engine.shape().parts(length)) {
    parts.append(py::make_tuple(name, first, stride, rows, row_bytes));
  }
  return parts;
}

void bind_session(py::module_& module) {
  py::enum_<DraftSource>(module, "DraftSource")
      .value("NONE", DraftSource::None)
      .value("MODEL", DraftSource::Model)
      .value("NGRAM", DraftSource::Ngram)
      .value("FUNCTION", DraftSource::Function);
  py::enum_<Commit>(module, "Commit")
      .value("DIRECT", Commit::Direct)
      .value("REPLAY", Commit::Replay);

  py::class_<Proposal>(module, "Proposal")
      .def_readonly("tokens", &Proposal::tokens)
      .def_readonly("confidence", &Proposal::confidence)
      .def_property_readonly("logits", [](const Proposal& proposal) {
        return py::array_t<float>(std::ssize(proposal.logits), proposal.logits.data());
      });

  py::class_<Session, std::shared_ptr<Session>>(module, "Session")
      .def(py::init(&open_session), "engine"_a, "context"_a, "source"_a, "function"_a,
           "draft_tokens"_a, "commit"_a, "lookup"_a)
      .def_property_readonly("tokens", &Session::tokens)
      .def_property_readonly("length", [](const Session& self) { return self.tokens().size(); })
      .def_property_readonly("context", &Session::context)
      .def_property_readonly("vocabulary", &Session::vocabulary)
      .def_property_readonly("target_cache_bytes", &Session::target_cache_bytes)
      .def_property_readonly("draft_cache_bytes", &Session::draft_cache_bytes)
      .def("check",
           [](const Session& self, const Ids& ids) { self.check(ids, self.tokens().size()); })
      .def("append", [](Session& self, const Ids& ids) { self.append(ids); })
      .def("rewind", &Session::rewind)
      .def("reset", &Session::reset, Unlocked())
      .def(
          "prefill", [](Session& self) { return self.prefill(); }, Unlocked())
      .def("eval_into", eval_into, "ids"_a, "out"_a.noconvert())
      .def("step", step, "ids"_a, "deliver"_a, Unlocked())
      .def("propose", &Session::propose, Unlocked())
      .def("target_state", state<&Session::target_state>)
      .def("draft_state", state<&Session::draft_state>);
}

py::list take_scores(Generation& generation) {
  py::list rows;
  for (const std::vector<Logprob>& scores : generation.take_scores()) {
    py::list row;
    for (const auto& [token, value] : scores) row.append(py::make_tuple(token, value));
    rows.append(row);
  }
  return rows;
}

py::list trace(const Generation& generation) {
  py::list cycles;
  for (const auto& [position, source, drafts, accepted, seconds] : generation.trace()) {
    cycles.append(
        py::make_tuple(position, source, drafts, accepted, seconds.drafting, seconds.verifying));
  }
  return cycles;
}

void bind_generation(py::module_& module) {
  py::enum_<Finish>(module, "Finish")
      .value("RUNNING", Finish::Running)
      .value("STOP", Finish::Stop)
      .value("LENGTH", Finish::Length)
      .value("NOT_FINITE", Finish::NotFinite);

  py::class_<Sampling>(module, "Sampling")
      .def(py::init<float, int32_t, float, float, float, uint64_t, float, float>(), "temperature"_a,
           "top_k"_a, "top_p"_a, "min_p"_a, "repetition_penalty"_a, "seed"_a, "presence_penalty"_a,
           "frequency_penalty"_a);

  py::class_<GenerationStats>(module, "GenerationStats")
      .def_readonly("reused_tokens", &GenerationStats::reused_tokens)
      .def_readonly("passes", &GenerationStats::passes)
      .def_readonly("lookup_passes", &GenerationStats::lookup_passes)
      .def_readonly("drafted", &GenerationStats::drafted)
      .def_readonly("accepted", &GenerationStats::accepted)
      .def_readonly("prefill_seconds", &GenerationStats::prefill_seconds)
      .def_readonly("decode_seconds", &GenerationStats::decode_seconds)
      .def_readonly("draft_seconds", &GenerationStats::draft_seconds)
      .def_readonly("verify_seconds", &GenerationStats::verify_seconds);

  py::class_<Generation, std::shared_ptr<Generation>>(module, "Generation")
      .def(py::init([](const std::shared_ptr<Session>& session, const Ids& prompt, int max_tokens,
                       const Sampling& sampling, const Ids& end_tokens,
                       std::optional<int> alternatives, bool traced) {
             return Generation(session, prompt,
                               {max_tokens, sampling, end_tokens, alternatives, traced});
           }),
           "session"_a, "prompt"_a, "max_tokens"_a, "sampling"_a, "end_tokens"_a,
           "alternatives"_a = py::none(), "trace"_a = false)
      .def("advance", &Generation::advance, Unlocked())
      .def("take_tokens", &Generation::take_tokens)
      .def("take_scores", take_scores)
      .def("trace", trace)
      .def("stop", &Generation::stop)
      .def_property_readonly("finish", &Generation::finish)
      .def_property_readonly("stats", &Generation::stats, py::return_value_policy::copy);
}

std::unique_ptr<Scheduler> open_scheduler(const std::shared_ptr<Engine>& engine, int concurrency,
                                          std::optional<int> cache_tokens,
                                          std::optional<int> context, DraftSource source,
                                          std::optional<int> draft_tokens, bool lookup) {
  const py::gil_scoped_release unlocked;
  auto scheduler = std::make_unique<Scheduler>(
      engine,
      SchedulerOptions{concurrency,
                       cache_tokens.value_or(std::max(2 * engine->shape().context, 32768)),
                       engine->captures_graphs()},
      SessionOptions{context, source, {}, draft_tokens, Commit::Direct, lookup});
  if (context) check_context(*engine, *context, source);
  return scheduler;
}

void bind_scheduler(py::module_& module) {
  py::class_<Scheduler>(module, "Scheduler")
      .def(py::init(&open_scheduler), "engine"_a, "concurrency"_a, "cache_tokens"_a, "context"_a,
           "source"_a, "draft_tokens"_a, "lookup"_a)
      .def(
          "submit",
          [](Scheduler& self, const Ids& prompt, int max_tokens, const Sampling& sampling,
             const Ids& end_tokens, std::optional<int> alternatives, bool traced,
             const std::string& scope) {
            return self.submit(prompt,
                               {max_tokens, sampling, end_tokens, alternatives, traced, scope});
          },
          "prompt"_a, "max_tokens"_a, "sampling"_a, "end_tokens"_a, "alternatives"_a, "trace"_a,
          "scope"_a = "")
      .def("advance", &Scheduler::advance, Unlocked())
      .def_property_readonly("context", &Scheduler::context)
      .def_property_readonly("running", &Scheduler::running)
      .def_property_readonly("cached_tokens", &Scheduler::cached_tokens);
}

}  // namespace

void bind_engine(py::module_& module) {
  module.attr("MAX_LOGIT_ROWS") = kMaxLogitRows;
  module.def("cuda_unavailable_reason", cuda_unavailable_reason);
  module.def("cpu_kernels", cpu::available_isas);
  module.def("default_threads", cpu::default_threads);
  module.def(
      "read_bandwidth",
      [](const std::string& device, int threads) { return read_bandwidth({device, threads}); },
      Unlocked());

  module.def("is_block_drafter",
             [](const FileOrPath& file) { return is_drafter(open_file(file)->metadata()); });

  using Integer = std::optional<int>;
  using Flag = std::optional<bool>;
  using Real = std::optional<double>;
  py::class_<DraftOptions>(module, "DraftOptions")
      .def(py::init<Integer, Flag, Real, Real, Integer, Integer, Flag>(), "window"_a, "causal"_a,
           "embedding_scale"_a, "yarn_factor"_a, "yarn_context"_a, "pool"_a, "shortlist"_a);

  py::class_<TokenMap>(module, "TokenMap").def(py::init<Ids, Ids>(), "to_drafter"_a, "to_target"_a);

  py::class_<Engine, std::shared_ptr<Engine>>(module, "Engine")
      .def(py::init(&open_engine), "target"_a, "drafter"_a, "device"_a, "threads"_a, "kernels"_a,
           "draft_options"_a, "token_map"_a)
      .def("state_parts", state_parts)
      .def_readonly("file", &Engine::file)
      .def_readonly("passed_over", &Engine::passed_over)
      .def_property_readonly("is_gpu", &Engine::is_gpu)
      .def_property_readonly("device", &Engine::device)
      .def_property_readonly("vocabulary",
                             [](const Engine& self) { return self.shape().vocabulary; })
      .def_property_readonly("context", [](const Engine& self) { return self.shape().context; })
      .def_property_readonly("max_drafts", [](const Engine& self) {
        return self.drafter() ? self.drafter()->max_drafts() : 0;
      });
  bind_session(module);
  bind_generation(module);
  bind_scheduler(module);
}

}  // namespace draftline::bindings
