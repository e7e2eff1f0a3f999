#!/usr/bin/env bash
# Fuzzes with several workers that share a corpus. Each starts again after a finding.
# Leaves OUT/findings (each input with its report), OUT/corpus and OUT/totals.txt.
set -euo pipefail
[ $# = 5 ] || { echo "usage: $0 BINARY SEEDS SECONDS WORKERS OUT" >&2; exit 2; }
binary=$1 seeds=$2 seconds=$3 workers=$4 out=$5
mkdir -p "$out"/{corpus,findings,logs}
export ASAN_OPTIONS=allocator_may_return_null=1:quarantine_size_mb=64:malloc_context_size=8:${ASAN_OPTIONS:-}
export UBSAN_OPTIONS=print_stacktrace=1

work() {
  local log left input
  for ((round = 0; (left = seconds - SECONDS) > 0; ++round)); do
    log=$out/logs/$$-$1-$round.txt
    "$binary" "$out/corpus" "$seeds" -max_total_time="$left" -max_len=65536 -timeout=60 \
      -report_slow_units=60 -rss_limit_mb=4096 -reload=20 -entropic_scale_per_exec_time=1 \
      -mutate_depth=1 -print_final_stats=1 -artifact_prefix="$out/findings/" >"$log" 2>&1 && continue
    input=$(sed -n 's/.*Test unit written to //p' "$log" | tail -n 1)
    [ -n "$input" ] || { tail -n 20 "$log" | tee "$out/findings/failed-to-run.txt" >&2; return; }
    grep -av '^#[0-9]' "$log" | tail -n 120 >"$input.txt"
  done
}
for ((worker = 0; worker < workers; ++worker)); do work "$worker" & done
wait

{
  echo "seconds: $SECONDS, workers: $workers"
  cat "$out"/logs/$$-* | awk '/number_of_executed_units/ { runs += $2 }
    $3 == "cov:" && $4 > edges { edges = $4 } END { print "inputs: " runs ", edges: " edges }'
  echo "findings: $(find "$out/findings" -name '*.txt' | wc -l)"
  grep -rahE '^(SUMMARY|FINDING)' --include='*.txt' "$out/findings" | sort | uniq -c || true
} | tee -a "$out/totals.txt"
