// Decodes chunks on the host, and puts their wanted items in their places in the output.

#include "../../codecs/undo.h"
#include "../../codecs/entry.h"

// The steps along one axis, in bytes.
struct Axis {
  i64 source;
  i64 target;
};

// What all the chunks of one selection share. See `Cover` in cover.py for its tables.
struct Job {  // as in `_Assembler`, in host_route.py
  const Stage* stages;
  i64 stage_count;
  i64 chunk_bytes;
  i64 item_size;
  i64 rank;
  const Axis* axes;
  const Span* spans;
  const i64* boxes;
  const i64* first_boxes;  // one for each chunk, and one more
  u8* output;
  Block* left;  // `most_left` rows for each chunk: see `Request`
  i64 most_left;
};

// `RUN` is `run` where that is small, so that no function is called for each item.
template <i64 RUN>
static void copy_runs(const u8* from, u8* to, const Axis* axes, const i64* counts, i64 rank, i64 run) {
  if (rank == 0) return void(memcpy(to, from, run));
  const Axis step = *axes;
  for (i64 i = *counts; i; i--, from += step.source, to += step.target)
    if (rank == 1)
      memcpy(to, from, RUN ? RUN : run);
    else
      copy_runs<RUN>(from, to, axes + 1, counts + 1, rank - 1, run);
}

// A box whose last axes are contiguous on both sides is copied in runs of all their bytes.
struct Box {
  const i64* row;
  i64 rank;
  i64 run;

  Box(const Job& job, i64 number)
      : row(job.boxes + number * (2 + job.rank)), rank(job.rank), run(job.item_size) {
    for (; rank; run *= row[2 + --rank]) {
      const Axis& axis = job.axes[rank - 1];
      if (row[1 + rank] > 1 && (axis.source != run || axis.target != run)) break;
    }
  }

  u8* place(const Job& job) const { return job.output + row[1]; }

  void copy(const Job& job, const u8* chunk) const {
    const auto copier = run == 1   ? copy_runs<1>
                        : run == 2 ? copy_runs<2>
                        : run == 4 ? copy_runs<4>
                        : run == 8 ? copy_runs<8>
                                   : copy_runs<0>;
    copier(chunk + row[0], place(job), job.axes, row + 2, rank, run);
  }
};

static Fault assemble_one(const Job& job, const u8* data, const Entry& entry, Workspace& workspace) {
  const i64 first = job.first_boxes[entry.number], end = job.first_boxes[entry.number + 1];
  const Box box(job, first);
  u8* const straight = box.run == job.chunk_bytes ? box.place(job) : nullptr;
  const Request request = {job.stages, job.stage_count, u64(entry.skipped),
                           job.chunk_bytes, job.spans[entry.number], straight,
                           job.left + entry.number * job.most_left, job.most_left};
  const u8* chunk = data + entry.offset;
  if (Fault fault = undo(request, chunk, entry.size, workspace)) return fault;
  for (i64 number = first; number < end && chunk != straight; number++)
    Box(job, number).copy(job, chunk);
  return SOUND;
}

// It stops at the first fault, and leaves that chunk's row in `culprit`.
extern "C" Fault assemble(const Job* job, const u8* data, const Entry* entries, i64 count,
                          i64* culprit) {
  thread_local Workspace workspace;
  Fault fault = SOUND;
  for (i64& row = *culprit = 0; row < count; row++)
    if ((fault = assemble_one(*job, data, entries[row], workspace))) break;
  workspace.trim();
  return fault;
}
