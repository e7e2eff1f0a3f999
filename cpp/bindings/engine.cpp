// Binds the engine, its sessions and their generations, and the queries about devices.
#include <pybind11/functional.h>
#include <pybind11/numpy.h>
#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>

#include <cmath>
#include <cstring>

#include "bindings/bindings.h"
#include "facade/draftline.h"

namespace py = pybind11;
using namespace py::literals;

namespace draftline::bindings {
namespace {

using Ids = std::vector<int32_t>;
using Unlocked = py::call_guard<py::gil_scoped_release>;

// With a token map, the drafter is an ordinary model.
std::shared_ptr<Engine> open_engine(const FileOrPath& target,
                                    const std::optional<FileOrPath>& drafter,
                                    const DeviceOptions& device, const DraftOptions& draft_options,
                                    std::optional<TokenMap> token_map, bool optional_drafter) {
  const py::gil_scoped_release unlocked;
  const auto target_file = open_file(target),
             drafter_file = drafter ? open_file(*drafter) : nullptr;
  return load_engine(device, *target_file,
                     {drafter_file.get(), draft_options, std::move(token_map), optional_drafter});
}

std::shared_ptr<Session> open_session(const std::shared_ptr<Engine>& engine,
                                      std::optional<int> context, DraftSource source,
                                      DraftFunction function, std::optional<int> draft_tokens,
                                      Commit commit, bool lookup) {
  const py::gil_scoped_release unlocked;
  return std::make_shared<Session>(
      engine, SessionOptions{context, source, std::move(function), draft_tokens, commit, lookup});
}

void eval_into(Session& session, const Ids& ids, py::array_t<float, py::array::c_style>& out) {
  const std::span logits(out.mutable_data(), static_cast<size_t>(out.size()));
  const py::gil_scoped_release unlocked;
  session.eval(ids, logits);
}

template <std::vector<uint16_t> (Session::*Read)()>
py::bytes state(Session& session) {
  std::vector<uint16_t> words;
  {
    const py::gil_scoped_release unlocked;
    words = (session.*Read)();
  }
  return {reinterpret_cast<const char*>(words.data()), words.size() * sizeof(uint16_t)};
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
      .value("FUNCTION", DraftSource::Function)
      .value("FORCED", DraftSource::Forced);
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
      .def_property_readonly("computed", [](Session& self) { return self.sequence().computed(); })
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
      .def(
          "step", [](Session& self, const Ids& ids, bool deliver) { self.forward(ids, deliver); },
          "ids"_a, "deliver"_a, Unlocked())
      .def("propose", &Session::propose, Unlocked())
      .def("target_state", state<&Session::target_state>)
      .def("draft_state", state<&Session::draft_state>);
}

// Calls an object with commit() and fill(), as _core.pyi describes them.
class PythonConstraint final : public Constraint {
 public:
  explicit PythonConstraint(py::object object) : object_(std::move(object)) {}
  PythonConstraint(const PythonConstraint&) = delete;
  PythonConstraint& operator=(const PythonConstraint&) = delete;
  ~PythonConstraint() override {
    const PyGILState_STATE state = PyGILState_Ensure();
    Py_DECREF(object_.release().ptr());
    PyGILState_Release(state);
  }

  Ids commit(std::span<const int32_t> tokens) override {
    const py::gil_scoped_acquire locked;
    return object_.attr("commit")(Ids(tokens.begin(), tokens.end())).cast<Ids>();
  }

  // Python gets an array of its own, since it may keep a reference, in a traceback for instance.
  void fill_masks(std::span<const int32_t> drafts, std::span<uint32_t> masks) override {
    const py::gil_scoped_acquire locked;
    const size_t rows = drafts.size() + 1;
    py::array_t<int32_t> array({rows, masks.size() / rows});
    std::memset(array.mutable_data(), 0, masks.size_bytes());
    object_.attr("fill")(Ids(drafts.begin(), drafts.end()), array);
    std::memcpy(masks.data(), array.data(), std::min<size_t>(array.nbytes(), masks.size_bytes()));
  }

 private:
  py::object object_;
};

GenerationOptions make_options(int max_tokens, const Sampling& sampling, Ids end_tokens,
                               std::optional<int> alternatives, bool traced, std::string scope,
                               const py::object& constraint, std::map<int32_t, float> logit_bias,
                               Ids prediction, std::optional<int> prompt_alternatives,
                               int first_scored, LogprobsMode logprobs_mode) {
  return {
      .max_tokens = max_tokens,
      .sampling = sampling,
      .end_tokens = std::move(end_tokens),
      .alternatives = alternatives,
      .trace = traced,
      .scope = std::move(scope),
      .constraint = constraint.is_none() ? nullptr : std::make_shared<PythonConstraint>(constraint),
      .logit_bias = std::move(logit_bias),
      .prediction = std::move(prediction),
      .prompt_alternatives = prompt_alternatives,
      .first_scored = first_scored,
      .logprobs_mode = logprobs_mode};
}

template <std::vector<std::vector<Logprob>> (Generation::*Take)()>
py::list take_scores(Generation& generation) {
  py::list rows;
  for (const std::vector<Logprob>& scores : (generation.*Take)()) {
    py::list row;
    for (const auto& [token, value] : scores) row.append(py::make_tuple(token, value));
    rows.append(row);
  }
  return rows;
}

// take_scores() without a Python object for each entry: ids and logprobs, [token][entries].
py::tuple take_score_arrays(Generation& generation, size_t entries) {
  const std::vector<std::vector<Logprob>> rows = generation.take_logprobs();
  py::array_t<int32_t> ids({rows.size(), entries});
  py::array_t<float> values({rows.size(), entries});
  int32_t* id = ids.mutable_data();
  float* value = values.mutable_data();
  for (const std::vector<Logprob>& row : rows) {
    for (size_t i = 0; i < entries; ++i) {
      const Logprob entry = i < row.size() ? row[i] : Logprob{0, -INFINITY};
      *id++ = entry.token, *value++ = entry.logprob;
    }
  }
  return py::make_tuple(ids, values);
}

py::list trace(const Generation& generation) {
  py::list steps;
  for (const auto& [position, source, drafts, accepted, seconds] : generation.trace()) {
    steps.append(
        py::make_tuple(position, source, drafts, accepted, seconds.drafting, seconds.verifying));
  }
  return steps;
}

void bind_generation(py::module_& module) {
  py::enum_<Finish>(module, "Finish")
      .value("RUNNING", Finish::Running)
      .value("STOP", Finish::Stop)
      .value("LENGTH", Finish::Length)
      .value("NOT_FINITE", Finish::NotFinite)
      .value("NO_TOKEN_ALLOWED", Finish::NoTokenAllowed)
      .value("DEVICE_FAILED", Finish::DeviceFailed);
  py::enum_<LogprobsMode>(module, "LogprobsMode")
      .value("RAW", LogprobsMode::Raw)
      .value("PENALIZED", LogprobsMode::Penalized)
      .value("SAMPLED", LogprobsMode::Sampled);

  py::class_<Sampling>(module, "Sampling")
      .def(py::init<float, int32_t, float, float, float, uint64_t, float, float>(), "temperature"_a,
           "top_k"_a, "top_p"_a, "min_p"_a, "repetition_penalty"_a, "seed"_a, "presence_penalty"_a,
           "frequency_penalty"_a);

  py::class_<GenerationOptions>(module, "GenerationOptions")
      .def(py::init(&make_options), py::kw_only(), "max_tokens"_a, "sampling"_a,
           "end_tokens"_a = Ids(), "alternatives"_a = py::none(), "trace"_a = false, "scope"_a = "",
           "constraint"_a = py::none(), "logit_bias"_a = py::dict(), "prediction"_a = Ids(),
           "prompt_alternatives"_a = py::none(), "first_scored"_a = 1,
           "logprobs_mode"_a = LogprobsMode::Penalized);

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
      .def(py::init<const std::shared_ptr<Session>&, const Ids&, GenerationOptions>(), "session"_a,
           "prompt"_a, "options"_a)
      .def("advance", run_alone, Unlocked())
      .def("take_tokens", &Generation::take_tokens)
      .def("take_scores", take_scores<&Generation::take_logprobs>)
      .def("take_score_arrays", take_score_arrays)
      .def("take_prompt_scores", take_scores<&Generation::take_prompt_logprobs>)
      .def("trace", trace)
      .def("stop", &Generation::stop)
      .def_property_readonly("prefilled", &Generation::prefilled)
      .def_property_readonly("finish", &Generation::finish)
      .def_property_readonly("failure", &Generation::failure)
      .def_property_readonly("stats", [](const Generation& self) { return self.stats(); });
}

}  // namespace

void bind_engine(py::module_& module) {
  module.attr("MAX_LOGIT_ROWS") = kMaxLogitRows;
  module.def("cuda_unavailable_reason", cuda_unavailable_reason);
  module.def("cpu_kernels", cpu_kernels);
  module.def("default_threads", default_threads);
  module.def(
      "read_bandwidth",
      [](const std::string& device, int threads) { return read_bandwidth({device, threads}); },
      Unlocked());

  module.def("is_block_drafter",
             [](const FileOrPath& file) { return is_block_drafter(*open_file(file)); });

  using Integer = std::optional<int>;
  using Flag = std::optional<bool>;
  using Real = std::optional<double>;
  py::class_<DraftOptions>(module, "DraftOptions")
      .def(py::init<Integer, Flag, Real, Real, Integer, Integer, Flag>(), "window"_a, "causal"_a,
           "embedding_scale"_a, "yarn_factor"_a, "yarn_context"_a, "pool"_a, "shortlist"_a);

  py::class_<TokenMap>(module, "TokenMap").def(py::init<Ids, Ids>(), "to_drafter"_a, "to_target"_a);

  py::class_<Engine, std::shared_ptr<Engine>>(module, "Engine")
      .def(py::init(&open_engine), "target"_a, "drafter"_a, "device"_a, "draft_options"_a,
           "token_map"_a, "optional_drafter"_a)
      .def_property_readonly("offloaded", [](const Engine& self) { return self.offloaded(); })
      .def("spare_context", &Engine::spare_context, Unlocked())
      .def(
          "expert_reads",
          [](Engine& self) {
            const auto [reads, misses] = self.expert_reads();
            return std::pair(reads, misses);
          },
          Unlocked())
      .def("state_parts", state_parts)
      .def_property_readonly("passed_over", &Engine::passed_over)
      .def_property_readonly("is_gpu", [](const Engine& self) { return self.backend().is_gpu(); })
      .def_property_readonly("device",
                             [](const Engine& self) { return self.backend().description(); })
      .def_property_readonly("vocabulary",
                             [](const Engine& self) { return self.shape().vocabulary; })
      .def_property_readonly("context", [](const Engine& self) { return self.shape().context; })
      .def_property_readonly("max_drafts", [](const Engine& self) {
        return self.drafter() && self.drafter()->in_graph() ? self.drafter()->max_drafts(false) : 0;
      });
  bind_session(module);
  bind_generation(module);
}

}  // namespace draftline::bindings
