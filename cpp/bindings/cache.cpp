// The scheduler, and the forking and saving of sessions.
#include <pybind11/stl.h>

#include "bindings/bindings.h"
#include "engine/scheduler.h"

namespace py = pybind11;
using namespace py::literals;

namespace draftline::bindings {
namespace {

// Runs `save` without the GIL. `write` gets a memoryview that is valid only during its call.
void save_to(const py::function& write, const std::function<void(const ByteSink&)>& save) {
  const py::gil_scoped_release unlocked;
  save([&](std::span<const std::byte> bytes) {
    const py::gil_scoped_acquire locked;
    write(py::memoryview::from_memory(bytes.data(), std::ssize(bytes)));
  });
}

// Runs `load` on the buffer's bytes, without the GIL.
template <typename Load>
auto load_from(const py::buffer& buffer, Load load) {
  const py::buffer_info info = buffer.request();
  if (info.ndim != 1 || info.strides[0] != 1) throw py::type_error("the state must be plain bytes");
  const py::gil_scoped_release unlocked;
  return load(std::span(static_cast<const std::byte*>(info.ptr), static_cast<size_t>(info.size)));
}

std::unique_ptr<Scheduler> open_scheduler(const std::shared_ptr<Engine>& engine, int concurrency,
                                          std::optional<int> cache_tokens,
                                          std::optional<int> context, DraftSource source,
                                          std::optional<int> draft_tokens, bool lookup,
                                          bool interactive) {
  const py::gil_scoped_release unlocked;
  return std::make_unique<Scheduler>(
      engine, SchedulerOptions{concurrency, cache_tokens, {}, interactive},
      SessionOptions{context, source, {}, draft_tokens, Commit::Direct, lookup});
}

std::vector<std::pair<std::string, std::vector<int32_t>>> list_prefixes(Scheduler& scheduler) {
  std::vector<std::pair<std::string, std::vector<int32_t>>> pairs;
  for (auto& [scope, tokens] : scheduler.prefixes()) {
    pairs.emplace_back(std::move(scope), std::move(tokens));
  }
  return pairs;
}

}  // namespace

void bind_cache(py::module_& module) {
  using Tokens = std::vector<int32_t>;
  using WithoutGil = py::call_guard<py::gil_scoped_release>;

  py::class_<Session, std::shared_ptr<Session>>(module.attr("Session"))
      .def("copy_from", &Session::copy_from, WithoutGil())
      .def("save_state",
           [](Session& self, const py::function& write) {
             save_to(write, [&](const ByteSink& sink) { self.save_state(sink); });
           })
      .def("load_state", [](Session& self, const py::buffer& state) {
        load_from(state, [&](auto bytes) { self.load_state(bytes); });
      });

  py::class_<Scheduler>(module, "Scheduler")
      .def(py::init(&open_scheduler), "engine"_a, "concurrency"_a, "cache_tokens"_a, "context"_a,
           "source"_a, "draft_tokens"_a, "lookup"_a, "interactive"_a)
      .def(
          "submit",
          [](Scheduler& self, const Tokens& prompt, const GenerationOptions& options) {
            return self.submit(prompt, options);
          },
          "prompt"_a, "options"_a)
      .def("advance", &Scheduler::advance, WithoutGil())
      .def("prefixes", list_prefixes, WithoutGil())
      .def("save_prefix",
           [](Scheduler& self, const std::string& scope, const Tokens& tokens,
              const py::function& write) {
             save_to(write, [&](const ByteSink& sink) { self.save_prefix({scope, tokens}, sink); });
           })
      .def("load_prefix",
           [](Scheduler& self, const std::string& scope, const Tokens& tokens,
              const py::buffer& state) {
             return load_from(state,
                              [&](auto bytes) { return self.load_prefix({scope, tokens}, bytes); });
           })
      .def_property_readonly("context", &Scheduler::context)
      .def_property_readonly("running", &Scheduler::running)
      .def_property_readonly("cache_tokens", [](const Scheduler& s) { return s.budget().tokens; })
      .def_property_readonly("cache_bytes", [](const Scheduler& s) { return s.budget().bytes; })
      .def_property_readonly("cached_tokens", [](const Scheduler& s) { return s.used().tokens; })
      .def_property_readonly("cached_bytes", [](const Scheduler& s) { return s.used().bytes; })
      .def_property_readonly("prefilled_tokens", &Scheduler::prefilled_tokens)
      .def_property_readonly("preemptions", &Scheduler::preemptions);
}

}  // namespace draftline::bindings
