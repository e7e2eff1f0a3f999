#include "facade/models.h"

#include <algorithm>
#include <utility>

#include "models/registry.h"
#include "ops/offload.h"
#include "speculate/block_proposer.h"
#include "speculate/mtp_proposer.h"

namespace draftline {
namespace {

// A model that leaves room for this many tokens is not offloaded.
constexpr int kResidentContext = 4096;
// One that is offloaded gets room for as many as a twelfth of the memory holds, within these
// limits.
constexpr int kLeastOffloadedContext = 8192, kMostOffloadedContext = 32768, kCacheShare = 12;
// The buffers of longer passes may take a sixteenth of the memory that a resident model leaves.
constexpr int kLongPassShare = 16;
// Offloading leaves no memory over, so it must allow for the small buffers that are not counted.
constexpr size_t kSlack = size_t{64} << 20;

// A dry run for `device`, unless there is a `backend`.
LoadedModels load_models(const ModelFiles& files, const Backend& device, Backend* backend,
                         const Placement& placement) {
  LoadedModels models;
  const auto loader_for = [&](const GgufFile& file, Storage& storage, const Placement& own) {
    return backend ? Loader(file, *backend, storage, own) : Loader(file, device.traits(), own);
  };
  Loader target_loader = loader_for(files.target, models.target.storage, placement);
  target_loader.kv_type = files.kv_type;
  models.target.model = load_target(target_loader);
  models.footprint = target_loader.footprint();
  models.offloadable = target_loader.offloadable();
  const DrafterSource& drafter = files.drafter;
  models.footprint.workspace += placement.bytes.stream_buffers;
  if (placement.bytes.in_host_memory() > 0) models.footprint.buffers += kSlack;
  if (!drafter.file) return models;

  // A drafter that reads the target's hidden states takes part in all of its passes.
  Storage storage;
  Loader loader = loader_for(*drafter.file, storage,
                             {.max_rows = drafter.token_map ? kMaxRows : placement.max_rows});
  loader.kv_type = files.kv_type;
  DraftOptions options = drafter.options;
  options.shortlist_by_default = !device.is_gpu();
  const auto keep = [&](auto& loaded, auto model) {
    loaded = {std::move(storage), std::move(model)};
  };
  if (drafter.token_map) {
    keep(models.draft_model, load_target(loader));
  } else if (mtp_place(loader) != MtpPlace::None) {
    keep(models.mtp_head, load_mtp_head(loader, models.target.model.get(), options));
  } else {
    keep(models.block_drafter, load_drafter(loader, models.target.model.get(), options));
  }
  models.footprint += loader.footprint();
  return models;
}

}  // namespace

bool LoadedModels::needs_checkpoints() const {
  const auto needs = [](const auto& loaded) {
    return loaded.model && loaded.model->shape().needs_checkpoints();
  };
  return needs(target) || needs(draft_model) || needs(block_drafter) || needs(mtp_head);
}

BytesForLength LoadedModels::bytes_needed(const Device& device) const {
  const ModelShape& shape = target.model->shape();
  const DraftModel* block = block_drafter.model.get();
  const MtpHead* mtp = mtp_head.model.get();
  const Target* small = draft_model.model.get();
  const size_t logits = shape.vocabulary + (small ? small->shape().vocabulary : 0);
  const size_t fixed =
      footprint.total() + graph_reserve(device) + sizeof(float) * kMaxLogitRows * logits;
  return [&shape, block, mtp, small, fixed](int length) {
    const int drafts = block ? block->max_drafts() : mtp ? MtpProposer::kMaxChain : 0;
    return fixed + shape.target_bytes(length, drafts) +
           (mtp ? MtpProposer::cache_bytes(*mtp, shape, length) : 0) +
           (block ? BlockProposer::cache_bytes(*block, shape, length) : 0) +
           (small ? small->shape().target_bytes(length, 0) : 0);
  };
}

LoadedModels ModelFiles::dry_run(const Backend& backend, const Placement& placement) const {
  return load_models(*this, backend, nullptr, placement);
}

LoadedModels ModelFiles::load(Backend& backend, const Placement& placement) const {
  return load_models(*this, backend, &backend, placement);
}

Placement ModelFiles::place(Backend& backend, std::optional<int> context) const {
  const OffloadOps* ops = backend.offloading();
  if (!ops) return {};
  const size_t free = backend.free_memory();
  const LoadedModels resident = dry_run(backend, {});
  const int longest = resident.target.model->shape().context;
  const auto aim = [&](int usual) { return std::min(context.value_or(usual), longest); };
  const BytesForLength needed = resident.bytes_needed(backend);
  if (const size_t least = needed(aim(kResidentContext)); least <= free) {
    // Longer passes prefill faster. But checkpoints can be taken only between passes, and a ring
    // buffer has to hold a whole one.
    if (resident.needs_checkpoints()) return {};
    const Placement longer{.max_rows = kMaxLongRows};
    const size_t extra = dry_run(backend, longer).footprint.total() - resident.footprint.total();
    return extra <= (free - least) / kLongPassShare ? longer : Placement{};
  }

  const int resident_context = longest_context(free, longest, needed);
  const auto place_for = [&](int max_rows, int length) {
    const LoadedModels models = dry_run(backend, {.max_rows = max_rows});
    // A batch leaves a tenth of the free memory unused, so the caches are given a ninth more.
    const BytesForLength own = models.bytes_needed(backend);
    const size_t all = own(length), spare = (all - models.footprint.total()) / 9 + kSlack;
    Placement placement =
        offload(models.offloadable, std::max(all + spare, free) - free, ops->free_host_memory());
    placement.max_rows = max_rows;
    placement.bytes.resident_context = resident_context;
    const bool fits = dry_run(backend, placement).bytes_needed(backend)(length) <= free;
    return std::pair(std::move(placement), fits);
  };
  const int affordable =
      longest_context(needed(1) + free / kCacheShare, kMostOffloadedContext, needed);
  const int roomy =
      std::min(std::max({affordable, kLeastOffloadedContext, context.value_or(0)}), longest);

  // Tables cost no speed, so they alone are tried first.
  const auto [least, least_fits] = place_for(kMaxRows, aim(kResidentContext));
  if (least_fits && !least.bytes.slows_decoding()) return least;
  // Longer passes need larger buffers, which must not push other matrices out.
  if (const auto [placement, fits] = place_for(kMaxLongRows, roomy);
      fits && placement.bytes.experts > 0 && placement.bytes.matrices == 0) {
    return placement;
  }
  if (const auto [placement, fits] = place_for(kMaxRows, roomy); fits) return placement;
  return least_fits ? least : place_for(kMaxRows, aim(kShortContext)).first;
}

}  // namespace draftline
