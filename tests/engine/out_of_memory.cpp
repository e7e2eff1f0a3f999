// A device that runs out of memory fails only the requests that do not fit alone, and changes no
// bit of any reply.
#include "graph_backend.h"
#include "replies.h"

namespace draftline::smoke {
namespace {

constexpr size_t kTableBytes = 8000;  // for the other requests' page tables, biases and histories

// Fails as a GPU does. Freed memory stays in a pool until the host waits for the device, a launch
// needs some memory outside that pool, and the workspace grows with a pass's rows and never
// shrinks.
class FailingBackend final : public GraphBackend {
 public:
  static constexpr size_t kLaunchBytes = 20'000, kWorkspaceRowBytes = 2000;

  size_t limit = std::numeric_limits<size_t>::max();
  size_t used = 0, peak = 0;
  int calls = 0;          // of allocate() and run()
  int failing_call = -1;  // fails whatever the limit

  bool is_gpu() const override { return true; }

  Memory allocate(size_t bytes) override {
    if (calls++ == failing_call || used + bytes > limit) fail(Fault::Device, "out of memory");
    Memory memory = GraphBackend::allocate(bytes);
    used += bytes;
    peak = std::max(peak, used);
    pooled_ = std::max(pooled_, used);
    const auto free = [this, bytes, inner = memory.get_deleter()](std::byte* at) {
      used -= bytes;
      inner(at);
    };
    return {memory.release(), free};
  }

  // The failing call runs its ops first, as a pass that stops after writing some state does.
  void run(const GraphKey& key, const std::function<void()>& ops) override {
    if (pooled_ + kLaunchBytes > limit) fail(Fault::Device, "out of memory for a launch");
    const bool fails = calls++ == failing_call;
    GraphBackend::run(key, ops);
    if (fails) fail(Fault::Device, "out of memory in a pass");
  }

  const void* fetch(const void* from, size_t bytes,
                    const std::function<void()>& meanwhile) override {
    pooled_ = used;
    return GraphBackend::fetch(from, bytes, meanwhile);
  }

  size_t free_memory() const override {
    pooled_ = used;
    return limit - used;
  }

  void attend(Queries q, const Attention& attention, float scale, const ForwardBatch& batch,
              Activations& out) override {
    if (batch.row_count > workspace_rows_) {
      workspace_.reset();
      workspace_rows_ = 0;
      workspace_ = allocate(batch.row_count * kWorkspaceRowBytes);
      workspace_rows_ = batch.row_count;
    }
    GraphBackend::attend(q, attention, scale, batch, out);
  }

 private:
  mutable size_t pooled_ = 0;
  Memory workspace_;
  int workspace_rows_ = 0;
};

struct Job {
  Tokens prompt;
  GenerationOptions options;
  bool constrained = false;

  GenerationOptions fresh_options() const {
    GenerationOptions fresh = options;
    if (constrained) fresh.constraint = std::make_shared<ToyGrammar>();
    return fresh;
  }
};

struct Reply {
  explicit Reply(Generation& generation)
      : tokens(generation.take_tokens()),
        logprobs(generation.take_logprobs()),
        prompt_logprobs(generation.take_prompt_logprobs()),
        finish(generation.finish()) {}

  bool operator==(const Reply& other) const {
    return tokens == other.tokens && finish == other.finish &&
           same_bits(logprobs, other.logprobs) && same_bits(prompt_logprobs, other.prompt_logprobs);
  }

  Tokens tokens;
  Scores logprobs, prompt_logprobs;
  Finish finish;
};

// Every reply crosses a page boundary. The last prompt shares a prefix with the first.
std::vector<Job> short_jobs() {
  std::vector<Job> jobs;
  for (const uint32_t seed : {0, 1, 2}) {
    jobs.push_back({random_tokens(seed == 2 ? 62 : 60, seed % 2),
                    {.max_tokens = 7, .sampling = {.temperature = 6, .seed = seed}}});
    jobs.back().options.alternatives = 1;
  }
  jobs[0].options.sampling.frequency_penalty = 0.5F;
  jobs[1].options.prompt_alternatives = 0;
  jobs[1].options.logit_bias = {{1, 1.0F}};
  jobs[2].constrained = true;
  return jobs;
}

struct Setup {
  std::string name;
  const GgufFile& target;
  DrafterSource drafter;

  SessionOptions drafting() const {
    if (!drafter.file) return {};
    return {.source = DraftSource::Model, .draft_tokens = 3};
  }
};

// A model that has just been loaded, so that its passes have allocated nothing yet.
struct Machine {
  explicit Machine(const Setup& setup)
      : engine(load_engine(backend, setup.target, setup.drafter)),
        scheduler(engine, {.concurrency = 4, .cache_tokens = 4096}, setup.drafting()) {
    backend->calls = 0;
  }

  std::vector<Reply> serve(std::span<const Job> jobs) {
    std::vector<std::shared_ptr<Generation>> generations;
    for (const Job& job : jobs) {
      generations.push_back(scheduler.submit(job.prompt, job.fresh_options()));
    }
    const auto running = [](const auto& each) { return each->finish() == Finish::Running; };
    for (int steps = 0; std::ranges::any_of(generations, running); ++steps) {
      expect(steps < 1000, "the batch does not end");
      scheduler.advance(0);
    }
    std::vector<Reply> replies;
    replies.reserve(generations.size());
    for (const auto& generation : generations) replies.emplace_back(*generation);
    return replies;
  }

  std::shared_ptr<FailingBackend> backend = std::make_shared<FailingBackend>();
  std::shared_ptr<Engine> engine;
  Scheduler scheduler;
};

std::vector<Reply> solo_replies(const Setup& setup, std::span<const Job> jobs) {
  const Machine machine(setup);
  std::vector<Reply> replies;
  for (const Job& job : jobs) {
    replies.emplace_back(*generate(machine.engine, {}, job.prompt, job.fresh_options()));
  }
  return replies;
}

void check_every_failure(const Setup& setup) {
  const std::vector<Job> jobs = short_jobs();
  const std::vector<Reply> expected = solo_replies(setup, jobs);
  for (int call = 0;; ++call) {
    Machine machine(setup);
    machine.backend->failing_call = call;
    expect(machine.serve(jobs) == expected, setup.name, ": a failure of call ", call,
           " changes a reply");
    if (machine.backend->calls <= call)
      return passed(setup.name, ": a failure of each of ", call, " calls");
  }
}

// From just what the hungriest short request needs alone, up to where the long one nearly fits.
void check_limits(const Setup& setup) {
  std::vector<Job> jobs = short_jobs();
  std::vector<Reply> expected = solo_replies(setup, jobs);
  size_t least = 0;
  for (const Job& job : jobs) {
    Machine machine(setup);
    machine.serve({&job, 1});
    least = std::max(least, machine.backend->peak + FailingBackend::kLaunchBytes + kTableBytes);
  }
  jobs.insert(jobs.begin() + 1, {random_tokens(kContext - 1, 9), {.max_tokens = 1}});
  int64_t preemptions = 0;
  for (size_t extra = 0; extra < 100'000; extra += 11'000) {
    Machine machine(setup);
    machine.backend->limit = least + extra;
    std::vector<Reply> replies = machine.serve(jobs);
    const Finish long_finish = replies[1].finish;
    replies.erase(replies.begin() + 1);
    expect(replies == expected, setup.name, ": with ", extra,
           " bytes to spare, a request that fits alone fails or changes");
    expect(extra > 0 || long_finish == Finish::DeviceFailed, setup.name, ": the long prompt fits");
    preemptions += machine.scheduler.preemptions();
  }
  expect(preemptions > 0, setup.name, ": memory was never short");
  passed(setup.name, ": byte limits, with ", preemptions, " preemptions");
}

// Two long replies, of which only one fits. Computing the preempted one again in a single pass
// would need a larger workspace than decoding it did.
void check_recomputation(const Setup& setup) {
  const std::array jobs{Job{random_tokens(60, 0), {.max_tokens = 440}},
                        Job{random_tokens(4, 1), {.max_tokens = 490}}};
  Machine alone(setup), machine(setup);
  alone.serve({jobs.data(), 1});
  machine.backend->limit = alone.backend->peak + FailingBackend::kLaunchBytes + kTableBytes;
  expect(machine.serve(jobs) == solo_replies(setup, jobs) && machine.scheduler.preemptions() > 0,
         "a preempted request that fits alone fails");
  passed("a long reply is computed again");
}

// The second request resumes in the middle of a cached page, and there is no room to copy that.
void check_shared_page(const Setup& setup) {
  const std::array jobs{Job{random_tokens(20, 0), {.max_tokens = 5}}};
  Machine machine(setup);
  const std::vector<Reply> expected = machine.serve(jobs);
  machine.backend->limit = machine.backend->used + FailingBackend::kLaunchBytes;
  for (int i = 0; i < 3; ++i) {
    expect(machine.serve(jobs) == expected, "a copy-on-write fails a request that fits alone");
  }
  passed("a lone request takes a shared page over");
}

// A replayed step is several passes, and a failure of any must leave only the reported tokens.
void check_replay(const Setup& setup) {
  const Job job = short_jobs().front();
  const Tokens expected = solo_replies(setup, {&job, 1}).front().tokens;
  SessionOptions drafting = setup.drafting();
  drafting.commit = Commit::Replay;
  for (int call = 0;; ++call) {
    const Machine machine(setup);
    Generation generation(std::make_shared<Session>(machine.engine, drafting), job.prompt,
                          job.options);
    machine.backend->failing_call = machine.backend->calls + call;
    for (int steps = 0; steps < 100 && generation.finish() == Finish::Running; ++steps) {
      try {
        run_alone(generation, 0);
      } catch (const Error& error) {
        expect(error.fault() == Fault::Device, error.what());
      }
    }
    expect(generation.take_tokens() == expected, "a failure of call ", call, " changes a replay");
    if (machine.backend->calls <= machine.backend->failing_call) break;
  }
  passed("a failure amid a replayed step");
}

}  // namespace

void check(const DeviceOptions& /*device*/) {
  for (const auto& [family, name] : {std::pair{Family::Qwen3, "dense"},
                                     {Family::Gemma4, "sliding"},
                                     {Family::Lfm2, "recurrent"}}) {
    const Weights weights = random_target(family);
    const auto target = target_file(weights), drafter = drafter_file(random_drafter(), weights);
    const Setup plain{name, *target}, block{concat(name, " with DFlash"), *target, {drafter.get()}};
    const Setup model{concat(name, " with a draft model"),
                      *target,
                      {.file = target.get(), .token_map = swapped_tokens()}};
    for (const Setup* setup : {&plain, &block, &model}) {
      check_every_failure(*setup);
      check_limits(*setup);
    }
    if (family == Family::Qwen3) {
      check_recomputation(plain);
      check_shared_page(plain);
      check_replay(model);
    }
  }
  const auto with_mtp = mtp_file(Family::Qwen3);
  const Setup mtp{"MTP", *with_mtp, {with_mtp.get()}};
  check_every_failure(mtp);
  check_limits(mtp);
}

}  // namespace draftline::smoke
